#!/usr/bin/env bash
# Runs a packed build, which it first unpacks in the user's cache folder. Tests need the project's root as the working
# folder, for their data.
#
#   run tests [GOOGLETEST FLAGS]   every test program
#   run NAME_test [FLAGS]          one of them
#   run COMMAND...                 any command, such as `basalt bench kernels`, with the programs on the PATH
set -euo pipefail

pack=$(dirname "$(realpath "$0")")
files=${XDG_CACHE_HOME:-${HOME:-$pack}/.cache}/basalt/pack-$(<"$pack/id")
if [[ ! -d $files ]]; then
  mkdir -p "$files.$$"
  "$pack/bin/zstd" -dc --long=30 "$pack/files.tar.zst" | tar -C "$files.$$" -x
  mv -T "$files.$$" "$files"
fi
export PATH=$files:$files/tests:$PATH

case ${1:-tests} in
  tests)
    failed=()
    for program in "$files"/tests/*_test; do
      echo "${program##*/}"
      "$program" --gtest_brief=1 "${@:2}" || failed+=("${program##*/}")
    done
    echo "Failed: ${failed[*]:-none}"
    ((${#failed[@]} == 0))
    ;;
  *) exec "$@" ;;
esac
