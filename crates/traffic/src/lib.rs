//! Captured traffic: a fixed-size store that lives in shared memory, and the file that carries it over a restart.

mod arena;
mod record;
mod store;

pub use record::{Entry, FORMAT, Identity, Microseconds, Parameter, ParameterValue, Sample, Usage, Variable};
pub use store::{Execution, Losses, Store, Ticket};
