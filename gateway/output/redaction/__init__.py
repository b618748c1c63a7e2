"""Takes secrets, and what a policy's detectors find, out of what a backend sends.

`given_secrets` picks the secrets from a backend's settings, and `secret_names` judges each name and value.
`user_option` reads the logins that follow `-u`. A message then passes through these:

- `redactor` walks its JSON, and hands each key and string to `text_search`.
- `general_search` has `escapes` decode the text, and searches each layer with `secret_finder` and
  `detectors`. A match is called a find, and the `[redacted]` that replaces it is called a mark.
  `folded_numbers` lets the detectors see a number that runs over two lines.
- `marking` puts the marks into the original text, so that JSON in it still parses. `yaml_quoting` does the
  same for YAML.

Most of a text holds nothing. So `text_search` first looks for clues, which are short pieces that any match
would contain, and gives `general_search` only the `excerpts` around them. `plain_addresses` finds the
commonest values without it. tests/output/test_shortcuts.py holds both shortcuts to the general result.
"""
