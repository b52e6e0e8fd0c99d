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

# The path of a package's test program, given the name of its target. It is built with the features of the whole
# workspace, so that nothing which `cargo test --workspace` has built is built again.
test_program() {
    cargo test --locked --workspace --no-run --message-format json | python3 -c '
import json, sys
package, target = sys.argv[1:]
for message in map(json.loads, sys.stdin):
    if message.get("executable") and message["profile"]["test"] and message["target"]["name"] == target:
        if message["package_id"].split("#")[-1].startswith(package + "@") or f"/{package}#" in message["package_id"]:
            print(message["executable"])' "$@"
}
