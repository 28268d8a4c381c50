//! The extension's crate is the only code that sees PostgreSQL. docs/architecture.md explains how the parts fit.

// A module may use only those in the groups above its own. tests/test_architecture.py checks that.
mod pg;

#[cfg(feature = "ablation")]
mod ablation;
mod settings;
mod trainer;

mod whatif;

mod analyze;

mod capture;

mod advise;
mod approximate;
mod fleet;
mod queue;

mod learn;

mod worker;

mod api;
mod hooks;

use pgrx::pg_guard;
// `#[pg_guard]` on a block of declarations looks for this at the root.
use pgrx::pg_sys::ffi;

pgrx::pg_module_magic!();

#[pg_guard]
pub extern "C-unwind" fn _PG_init() {
    #[cfg(feature = "ablation")]
    ablation::define();
    settings::define();
    hooks::install();
    if pg::is_preloading() {
        queue::reserve_shared_memory();
        capture::reserve_shared_memory();
        worker::register();
    }
}
