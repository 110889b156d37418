package testenv

import (
	"context"
	"fmt"
	"os"
	"strings"
)

// EnablePlugin starts one more of the plugins that come with RabbitMQ.
func (r *RabbitMQ) EnablePlugin(ctx context.Context, name string) error {
	const file = "enabled_plugins"
	enabled, err := os.ReadFile(r.workspace.path(file))
	if err != nil {
		return err
	}
	if err := r.workspace.writeLines(file, strings.Replace(string(enabled), "[", "["+name+",", 1)); err != nil {
		return err
	}
	_, err = r.Ctl(ctx, "eval", fmt.Sprintf("{ok, _, _} = rabbit_plugins:ensure(%q).", r.workspace.path(file)))
	return err
}
