//! Carries a database's `TunerState` from one tuner to the next.

use tuning::state::{FORMAT, TunerState};

use super::files::File;
use crate::pg::{self, sandbox::PgResult};

pub fn load() -> TunerState {
    File::State.read(pg::current_database()).and_then(|bytes| FORMAT.decode(&bytes).ok()).unwrap_or_default()
}

pub fn save(state: &TunerState) -> PgResult<()> {
    File::State.write(pg::current_database(), &FORMAT.encode(state))
}
