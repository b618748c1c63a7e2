backend: sample
tools:
  add: allow
  echo: allow
  now: allow
resources:
  "sample://welcome": allow
