#!/bin/sh
# Print a Python of 3.12 or later that can make a virtual environment.
# Each is tried, since a name on the PATH may be a pyenv shim with nothing behind it.
works() {
    "$1" -c 'import ensurepip, sys, venv; sys.exit(sys.version_info < (3, 12))' >/dev/null 2>&1
}

if [ -n "$PYTHON" ]; then
    works "$PYTHON" && echo "$PYTHON" && exit
    echo "PYTHON=$PYTHON is not a Python of 3.12 or later with the venv module." >&2
    exit 1
fi

for version in 3.12 3.13 3; do
    for candidate in "python$version" \
        "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version".*/bin/python \
        "$HOME"/.local/share/uv/python/cpython-"$version".*/bin/python; do
        works "$candidate" && echo "$candidate" && exit
    done
done

cat >&2 <<'END'
Hydratron needs Python 3.12 or later, with the venv module. Get one in any of these ways, and run make again:
    sudo apt install python3.12-venv
    uv python install 3.12
    pyenv install 3.12
Or name one that you have: make PYTHON=/path/to/python3.12
END
exit 1
