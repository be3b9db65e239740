//! What a run keeps: the user's files, finished models and its own last good state.
