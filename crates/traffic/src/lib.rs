//! Keeps captured statements in a fixed-size store in shared memory, and defines the file that carries them over a
//! restart.

mod arena;
mod record;
mod store;

pub use record::{Entry, FORMAT, Identity, Microseconds, Parameter, ParameterValue, Sample, Usage, Variable};
pub use store::{Execution, Losses, Store, Ticket};
