# The compiler, build tools and libraries. `./dev` installs them in .env/build.
name: basalt
channels: [conda-forge]
dependencies:
  - gxx=15.3.0
  - sysroot_linux-64=2.34
  - cmake=4.4.4
  - ninja=1.13.2
  - ccache=4.14
  - pkg-config=0.29.2
  - zstd=1.5.7
  - libhwy=1.4.0
  - pcre2=10.47
  - libutf8proc=2.11.3
  - cli11=2.7.2
  - nlohmann_json=3.12.0
  - gtest=1.18.0
  - cpp-httplib=0.43.2
  - libcurl=8.23.0
  - openssl=3.6.5
  - libedit=3.1.20260512
