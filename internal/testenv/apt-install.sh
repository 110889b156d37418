# Usage, as root: sh apt-install.sh PACKAGE [SERVICE...]
#
# Installs a package for its programs alone: its services stay off.

set -eu
package=$1
shift

policy=/usr/sbin/policy-rc.d
if [ ! -e $policy ]; then
	trap 'rm -f $policy' EXIT
	trap 'exit 1' HUP INT TERM
	printf '#!/bin/sh\nexit 101\n' >$policy
	chmod 755 $policy
fi

export DEBIAN_FRONTEND=noninteractive
# One unreachable source need not stop the install.
apt-get -qq update || true
apt-get -qq -o DPkg::Lock::Timeout=600 install --no-install-recommends "$package"

# The machine's own policy may have let them start, and a reboot would.
for service; do
	if [ -d /run/systemd/system ]; then
		systemctl disable --now "$service"
	elif [ -x "/etc/init.d/$service" ]; then
		"/etc/init.d/$service" stop || true
		update-rc.d "$service" disable
	fi
done
