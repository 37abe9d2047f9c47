// Package models checks the protocols' rules, written in Promela, with spin.
// The search covers every order of events within each model's small bounds.
package models
