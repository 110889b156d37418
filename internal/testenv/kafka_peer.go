package testenv

import (
	"context"
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"regexp"
)

// StartPeer adds a broker to this one's cluster. Its id must be new, and above 1.
func (k *Kafka) StartPeer(ctx context.Context, id int) (*Kafka, error) {
	if k.StandIn() {
		return nil, ErrStandIn
	}
	const file = "server.properties"
	own, err := os.ReadFile(filepath.Join(k.Dir(), file))
	if err != nil {
		return nil, err
	}
	s := &server{}
	peer := &Kafka{lifecycle: s, classPath: k.classPath}
	err = s.launch(ctx, "kafka", func(ctx context.Context) error {
		// Of two lines with one name, the later counts.
		err := s.workspace.writeLines(file, string(own), "process.roles=broker", fmt.Sprint("node.id=", id),
			"listeners=PLAINTEXT://"+s.Addr(), "advertised.listeners=PLAINTEXT://"+s.Addr())
		if err != nil {
			return err
		}
		meta, err := os.ReadFile(filepath.Join(k.Dir(), "data", "meta.properties"))
		if err != nil {
			return err
		}
		cluster := regexp.MustCompile(`cluster\.id=(\S+)`).FindSubmatch(meta)[1]
		s.command = func() *exec.Cmd { return peer.java("kafka.Kafka", file) }
		s.probe = func(ctx context.Context) error { return peer.admin(ctx, brokerReady) }
		return s.workspace.run(ctx, "format", peer.java("kafka.tools.StorageTool", "format", "--config", file, "--cluster-id", string(cluster)))
	})
	if err != nil {
		return nil, err
	}
	return peer, nil
}
