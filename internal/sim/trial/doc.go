// Package trial puts a simulated federation through faults, and has package
// check judge what its applications saw. Its tests are the seeded simulation,
// and a crash and an I/O error at every write. docs/testing.md describes them.
package trial
