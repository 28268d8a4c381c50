//! Implements the steps of the extension's scripts that SQL cannot take.

use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, store};
use crate::{queue, worker};

pub fn make_dump_table() -> PgResult<()> {
    store::make_dump_table();
    Ok(())
}

/// Channels that are in use now are left for the worker to hand over.
pub fn hand_over_channels() -> PgResult<()> {
    sandbox::as_owner(pg::current_role(), queue::hand_over_channels);
    worker::visit_at_commit();
    Ok(())
}
