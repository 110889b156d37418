package testenv

import (
	"os"
	"os/exec"
	"path/filepath"
)

// PrefixVariable names the environment variable that selects other builds of
// the servers: a folder, such as a conda environment, with their programs below it.
const PrefixVariable = "TESTENV_PREFIX"

// program is an executable, the places to look for it, and the packages that have it.
type program struct {
	name     string
	dirs     []string // patterns that come before PATH
	inPrefix string   // its folder below the prefix, if the prefix must supply it
	apt      string
	services []string // what the apt package would start
	brew     string
}

var (
	pgrepProgram  = program{name: "pgrep", apt: "procps"}
	initdbProgram = program{
		name: "initdb", dirs: append(homebrew("postgresql*/bin"), "/usr/lib/postgresql/*/bin"), inPrefix: "bin",
		apt: "postgresql", services: []string{"postgresql"}, brew: "postgresql@18",
	}
	epmdProgram = program{
		name: "epmd", dirs: homebrew("erlang*/bin"), inPrefix: "bin",
		apt: "erlang-base", services: []string{"epmd.socket", "epmd.service"}, brew: "rabbitmq",
	}
	// On Debian and conda, PATH has only a wrapper that insists on the system's folders.
	rabbitmqProgram = program{
		name: "rabbitmq-server", dirs: append(homebrew("rabbitmq/sbin"), "/usr/lib/rabbitmq/bin"), inPrefix: "lib/rabbitmq/sbin",
		apt: "rabbitmq-server", services: []string{"rabbitmq-server"}, brew: "rabbitmq",
	}
	pgbouncerProgram = program{
		name: "pgbouncer", dirs: []string{"/usr/sbin"}, apt: "pgbouncer", services: []string{"pgbouncer"}, brew: "pgbouncer",
	}
	redisProgram = program{name: "redis-server", apt: "redis-server", services: []string{"redis-server"}, brew: "redis"}
	javaProgram  = program{name: "java", dirs: homebrew("openjdk/bin"), apt: "default-jre-headless", brew: "openjdk"}
	mavenProgram = program{name: "mvn", apt: "maven", brew: "maven"}
)

// needs lists each server's programs in the order to install them.
var needs = map[string][]program{
	"postgres":  {pgrepProgram, initdbProgram},
	"pgbouncer": {pgrepProgram, pgbouncerProgram},
	"rabbitmq":  {pgrepProgram, epmdProgram, rabbitmqProgram},
	"kafka":     {pgrepProgram, javaProgram},
	"mosquitto": {pgrepProgram, mosquittoProgram},
	"moto":      {pgrepProgram, pythonProgram},
	"nats":      {pgrepProgram, natsProgram},
	"redis":     {pgrepProgram, redisProgram},
}

func homebrew(dir string) []string {
	return []string{"/opt/homebrew/opt/" + dir, "/usr/local/opt/" + dir, "/home/linuxbrew/.linuxbrew/opt/" + dir}
}

// prefixDir returns the only folder that the program may come from, if there is one.
func (p program) prefixDir() string {
	if prefix := os.Getenv(PrefixVariable); prefix != "" && p.inPrefix != "" {
		return filepath.Join(prefix, p.inPrefix)
	}
	return ""
}

// find returns the program's path, or "" if it is not installed.
func (p program) find() string {
	candidate := p.name
	for _, dir := range p.dirs {
		if versions, _ := filepath.Glob(filepath.Join(dir, p.name)); len(versions) > 0 {
			candidate = versions[len(versions)-1]
			break
		}
	}
	if dir := p.prefixDir(); dir != "" {
		candidate = filepath.Join(dir, p.name)
	}
	path, err := exec.LookPath(candidate)
	if err != nil {
		return ""
	}
	return path
}
