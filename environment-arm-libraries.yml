# The engine's libraries for AArch64. `./dev test-arm` installs them in .env/arm-libraries.
name: basalt-arm-libraries
channels: [conda-forge]
dependencies:
  - libhwy=1.3.0
  - pcre2=10.47
  - libutf8proc=2.11.3
  - nlohmann_json=3.12.0
