#!/usr/bin/env bash
# Runs llmtop on Windows' own Python under Wine. Needs micromamba, uv, and Debian's wine and wine64.
# Usage: scripts/check_wine.sh MODEL.gguf [PYTHON_VERSION] [FOLDER]
set -euo pipefail
model="$(realpath "$1")"
version="${2:-3.11}"
root="$(realpath -m "${3:-$(mktemp -d)}")"
cd "$(dirname "$0")/.."

python="$root/python-$version"
packages="$python/Lib/site-packages"
export WINEPREFIX="$root/prefix" WINEDEBUG=-all WINEPATH="Z:$python/Library/bin"
# Wine's own C runtime lacks functions that numpy needs. The rest keeps dialogs from opening.
export WINEDLLOVERRIDES='ucrtbase=n,b;mscoree=;mshtml=;winedbg.exe=d'
unset PYTHONPATH

if [ ! -d "$packages/textual" ]; then
    micromamba create -qy -p "$python" -c conda-forge --platform win-64 --no-pyc "python=$version"
    uv pip install -q --target "$packages" --python-version "$version" --python-platform windows -r pyproject.toml
    rm -f "$python/DLLs/_wmi.pyd" # Python 3.12 asks WMI for the system's version, and Wine's never answers.
fi
# From Python 3.12 on, os.getppid calls PssCaptureSnapshot, which Wine 8 lacks.
if [ "$version" != 3.11 ]; then
    echo 'import os, psutil; os.getppid = lambda: psutil.Process().ppid()' >"$packages/sitecustomize.py"
fi
if [ ! -d "$WINEPREFIX" ]; then
    wine winecfg -v win10
fi
if [ ! -d "$root/llama.cpp" ]; then
    micromamba create -qy -p "$root/llama.cpp" -c conda-forge 'llama.cpp=9222=cpu*'
fi
rm -rf "$packages/llmtop"
cp -rL llmtop "$packages/"

# The server is Linux's own, so llmtop reaches it as it would one on another machine.
port="$(python3 -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')"
"$root/llama.cpp/bin/llama-server" -m "$model" --port "$port" --threads 1 --metrics >"$root/server.log" 2>&1 &
trap 'kill $!' EXIT

# Wine's console garbles text, so Python gets none.
script="$PWD/scripts/check_windows.py"
cd "$root"
wine "$python/python.exe" "Z:$script" "Z:$model" "http://127.0.0.1:$port" </dev/null 2>&1 | cat
