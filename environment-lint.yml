# The linters. `./dev lint` installs them in .env/lint, so that whoever only runs a model never downloads them.
name: basalt-lint
channels: [conda-forge]
dependencies:
  - clang-tools=22.1.0
  - clang-format=22.1.0
  - clang-22=22.1.0  # For the built-in headers that clang-tidy needs.
  - python=3.11.17
  - ruff=0.16.9
  - mypy=2.3.0
  - numpy=2.3.5
  - shellcheck=0.11.0
