# yaml-language-server: $schema=../schemas/policy.json
#
# The reference git server, with a folder of repositories for each tenant:
#
#   git:
#     command: uvx
#     args: [--with, "gitpython<3.3", mcp-server-git]    # later versions need Git 2.52
#     isolation: tenant
#     sandbox: {write: ["${REPOS_ROOT:-/srv/repos}/{tenant}"]}
backend: git

arguments:
  repo_path: {under: "${REPOS_ROOT:-/srv/repos}/{tenant}", except: [.git]}
  # Nothing that git could take for an option.
  target: &revision {pattern: "^[A-Za-z0-9_][A-Za-z0-9_./@~^-]*$", maxLength: 200}
  revision: *revision
  branch_name: *revision
  base_branch: *revision
  contains: *revision
  not_contains: *revision

tools:
  git_status: &read
    scopes: [git:read]
    output_size: 128KiB
    overflow: page
  "git_diff*": *read
  git_show: *read
  git_branch: *read
  git_log:
    <<: *read
    arguments:
      max_count: {minimum: 1, maximum: 200}

  git_add:
    scopes: [git:write]
    arguments:
      # Relative to the repository, so `under` does not fit.
      files:
        items: {pattern: "^[^/~:-]", not: {pattern: "(^|/)(\\.\\.|\\.git)(/|$)"}}
  git_create_branch: &write
    scopes: [git:write]
    audit: [repo_path, branch_name]
  git_checkout:
    <<: *write
    destructive: true
  git_commit: &confirmed
    scopes: [git:write]
    confirm: true
    destructive: true
    audit: [repo_path]
  git_reset: *confirmed

tests:
  - caller: &reader {tenant: acme, scopes: [git:read]}
    tool: git_diff
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme/site", target: HEAD~2}
    expect: allow
  - caller: *reader
    tool: git_diff
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme/site", target: --output=notes.txt}
    expect: deny
  - caller: *reader
    tool: git_log
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme-labs/site"}
    expect: deny
  - caller: *reader
    tool: git_commit
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme/site", message: Fix}
    expect: deny
  - caller: &writer {tenant: acme, scopes: [git:write]}
    tool: git_add
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme/site", files: [src/app.py, .gitignore]}
    expect: allow
  - caller: *writer
    tool: git_add
    arguments: {repo_path: "${REPOS_ROOT:-/srv/repos}/acme/site", files: [../../globex/site/plan.md]}
    expect: deny
