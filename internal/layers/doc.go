// Package layers is the table of which package may import which, and the test
// that holds the code against it.
package layers
