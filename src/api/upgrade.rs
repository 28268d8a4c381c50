//! Steps of the extension's scripts that SQL cannot take.

use crate::pg::sandbox::{self, Outcome};
use crate::pg::{self, store};
use crate::{queue, worker};

pub fn make_dump_table() -> Outcome<()> {
    store::make_dump_table();
    Ok(())
}

/// The worker takes those that are in use now.
pub fn hand_over_channels() -> Outcome<()> {
    sandbox::as_owner(pg::current_role(), queue::hand_over_channels);
    worker::visit_at_commit();
    Ok(())
}
