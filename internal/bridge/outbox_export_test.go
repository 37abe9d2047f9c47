package bridge

// The outbox's hot queries, and the settings that they run under.
const (
	ByIndex     = byIndex
	LanesQuery  = lanesQuery
	RowsQuery   = rowsQuery
	HoldsQuery  = holdsQuery
	FailQuery   = failQuery
	DeleteQuery = deleteQuery
)
