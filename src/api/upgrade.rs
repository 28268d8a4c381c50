//! Steps of the extension's scripts that SQL cannot take.

use crate::pg::sandbox::{self, PgResult};
use crate::pg::{self, store};
use crate::{queue, worker};

pub fn make_dump_table() -> PgResult<()> {
    store::make_dump_table();
    Ok(())
}

/// The worker takes those that are in use now.
pub fn hand_over_channels() -> PgResult<()> {
    sandbox::as_owner(pg::current_role(), queue::hand_over_channels);
    worker::visit_at_commit();
    Ok(())
}
