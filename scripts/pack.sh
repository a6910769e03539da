#!/usr/bin/env bash
# Packs the programs of a build folder in pack/, with their libraries, for a machine that has only a checkout and glibc
# 2.34 or later. Run it from the project's root with the toolchain on the PATH, as `./dev pack` does.
set -euo pipefail
shopt -s nullglob

build=${1:-build}
files=$(mktemp -d)
trap 'rm -rf "$files"' EXIT

# Copies a program to FOLDER, and the libraries that it loads from outside the system to LIBRARIES.
carry() {
  local program=$1 folder=$2 libraries=$3
  mkdir -p "$folder" "$libraries"
  strip -o "$folder/${program##*/}" "$program"
  cmake -P /dev/stdin <<<"file(RPATH_SET FILE [[$folder/${program##*/}]]
                               NEW_RPATH [[\$ORIGIN/$(realpath --relative-to="$folder" "$libraries")]])" >/dev/null
  ldd "$program" | awk '$2 == "=>" && $3 !~ /^(\/usr)?\/lib/ { print $1, $3 }' | while read -r name path; do
    [[ -e $libraries/$name ]] || strip -o "$libraries/$name" "$path"
  done
}

for program in "$build/basalt" "$build"/examples/*_example; do carry "$program" "$files" "$files/lib"; done
for program in "$build"/tests/*_test; do carry "$program" "$files/tests" "$files/lib"; done

# Every program holds its own copy of the kernels. One long window of compression stores them once.
rm -rf pack
carry "$(type -P zstd)" pack/bin pack/lib
tar -C "$files" -c . | zstd -q -9 --long=30 -o pack/files.tar.zst
cksum <pack/files.tar.zst | tr ' ' - >pack/id
cp scripts/run_packed.sh pack/run
echo "pack/ holds $(du -sh pack | cut -f 1). In a checkout elsewhere: pack/run tests, or pack/run basalt ARGS" >&2
