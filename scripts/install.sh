# shellcheck shell=bash
# How the test scripts install what a machine lacks. They source this from the top of the checkout.

as_root() { if [ "$(id -u)" = 0 ]; then "$@"; else sudo "$@"; fi; }

apt_install() {
    as_root apt-get update -qq
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"
}

# Into target/python.
pip_install() {
    if [ ! -x target/python/bin/pip ]; then
        python3 -c 'import ensurepip' 2>/dev/null || apt_install python3-venv
        python3 -m venv target/python
    fi
    target/python/bin/pip install --quiet "$@"
}
