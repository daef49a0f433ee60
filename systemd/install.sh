#!/bin/sh
# Installs or upgrades the system daemon. Arguments go to pip, in place of this checkout.
set -eu
here=$(dirname "$(readlink -f "$0")")
[ "$(id -u)" = 0 ] || { echo "install.sh: installing a service needs root; run it with sudo" >&2; exit 1; }
[ $# -gt 0 ] || set -- "$here/.."
umask 022

# The distribution's Python: the unit hides home folders, and every user must be able to run attachctl.
[ -x /opt/attachd/bin/pip ] || "${PYTHON:-/usr/bin/python3}" -m venv /opt/attachd
/opt/attachd/bin/pip install --quiet "$@"
/opt/attachd/bin/pip install --quiet --force-reinstall --no-deps "$@"
ln -sf /opt/attachd/bin/attachd /opt/attachd/bin/attachctl /usr/local/bin/

install -D -m 644 -t /etc/systemd/system "$here/attachd.socket" "$here/attachd.service"
install -D -m 644 "$here/attachd.sysusers" /etc/sysusers.d/attachd.conf
install -D -m 644 "$here/attachd.tmpfiles" /etc/tmpfiles.d/attachd.conf
[ -e /etc/attachd/attachd.toml ] || install -D -m 644 "$here/attachd.toml" /etc/attachd/attachd.toml
mkdir -p /usr/local/share/bash-completion/completions
/opt/attachd/bin/attachctl completion bash >/usr/local/share/bash-completion/completions/attachctl

/opt/attachd/bin/attachd --check-config >/dev/null # or a restart would leave jobs without a daemon
systemd-sysusers /etc/sysusers.d/attachd.conf
systemd-tmpfiles --create /etc/tmpfiles.d/attachd.conf
systemctl daemon-reload
systemctl enable --now attachd.socket
if systemctl is-active --quiet attachd.service; then
    systemctl restart attachd.service # which keeps the attachments
fi
echo "attachd is installed. Let a user in with: usermod -aG attachd USER"
