// Package faults holds the slow tests of the relay command: crashes, failovers,
// frozen servers, secured brokers and limits. They need the build tag faults.
// test/README.md lists them beside the quick ones.
//
// All run side by side. A test that harms a server starts its own.
package faults
