name: git
pypi: [mcp-server-git]
programs: [mcp-server-git, mcp_server_git]
version: 2026.10.19
was_run: true
keeps_state: false
network: false
# GitPython 3.3 refuses a Git older than 2.52, such as that of Debian 13 and so of the gateway's image.
uvx_options: [--with, "gitpython<3.3"]
folders: {options: [--repository, -r], hidden: [.git, .gitignore, .gitattributes]}

arguments:
  repo_path: {under: FOLDERS, except: [.git]}
  # Nothing that git could take for an option.
  target: &revision {pattern: "^[^-]"}
  revision: *revision
  branch_name: *revision
  base_branch: *revision
  contains: *revision
  not_contains: *revision
  files: {items: {pattern: "^[^/~:-]", not: {pattern: '(^|/)(\.\.|\.git)(/|$)'}}}
tools:
  git_status git_diff git_diff_staged git_diff_unstaged git_log git_show git_branch: allow
  git_add git_create_branch: {audit: [repo_path]}
  git_commit git_checkout git_reset: {confirm: true, destructive: true, audit: [repo_path]}
