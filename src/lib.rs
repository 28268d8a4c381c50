//! The extension: the only code that sees PostgreSQL. docs/architecture.md explains how the parts fit.

mod advise;
mod analyze;
mod api;
mod approximate;
mod capture;
mod fleet;
mod learn;
mod pg;
mod queue;
mod settings;
mod whatif;
mod worker;

use pgrx::pg_guard;
// `#[pg_guard]` on a block of declarations looks for this at the root.
use pgrx::pg_sys::ffi;

pgrx::pg_module_magic!();

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    let preloading = pg::is_preloading();
    settings::define(preloading);
    whatif::install_hooks();
    queue::install(preloading);
    if preloading {
        capture::install();

        worker::install();
    }
}
