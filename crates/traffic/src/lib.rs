//! Captured traffic: a fixed-size store that lives in shared memory, and the file that carries it over a restart.

mod arena;
pub mod file;
mod record;
mod store;

pub use record::{Entry, Identity, Microseconds, Parameter, Sample, Usage, Value, Variable};
pub use store::{Execution, Losses, Store, Ticket};
