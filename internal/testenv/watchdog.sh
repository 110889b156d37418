# Usage: sh watchdog.sh FOLDER
#
# Each line of input lists the processes now running in FOLDER. Input ends when
# the owner closes the workspace or dies; then they and the folder are removed.

trap '' HUP INT TERM PIPE

kill_tree() {
	# A stopped process cannot fork between the listing and the kill.
	kill -STOP "$1" || return
	for child in $(pgrep -P "$1"); do
		kill_tree "$child"
	done
	kill -KILL "$1"
}

running=
while read -r line; do
	running=$line
done
for pid in $running; do
	kill_tree "$pid"
done

# A killed Postgres leaves a shared memory segment, named in its pid file.
if [ -f "$1/data/postmaster.pid" ]; then
	sed -n 7p "$1/data/postmaster.pid" | { read -r _ id && ipcrm -m "$id"; }
fi

# A dying process may still add a file while the folder is being emptied.
rm -rf "$1" || { sleep 2 && rm -rf "$1"; }
