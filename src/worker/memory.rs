//! Carries a database's `Memory` from one tuner to the next.

use tuning::memory::{FORMAT, Memory};

use super::files::File;
use crate::pg::{self, sandbox::Outcome};

pub fn load() -> Memory {
    File::Memory.read(pg::current_database()).and_then(|bytes| FORMAT.decode(&bytes).ok()).unwrap_or_default()
}

pub fn save(memory: &Memory) -> Outcome<()> {
    File::Memory.write(pg::current_database(), &FORMAT.encode(memory))
}
