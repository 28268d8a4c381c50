//! The `stis.*` settings.

use std::time::Duration;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_sys};

static BUDGET_KB: GucSetting<i32> = GucSetting::<i32>::new(-1);
static HALF_LIFE_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(3 * 86_400);
static MAX_STATEMENTS: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub fn define(preloading: bool) {
    GucRegistry::define_int_guc(
        c"stis.budget",
        c"Space for the indexes that stis advises, earlier ones included.",
        c"-1 means half the size of the database's tables, and at least 64 MB.",
        &BUDGET_KB,
        -1,
        i32::MAX,
        GucContext::Suset,
        GucFlags::UNIT_KB,
    );
    GucRegistry::define_int_guc(
        c"stis.half_life",
        c"Age at which captured traffic counts for half.",
        c"",
        &HALF_LIFE_SECONDS,
        1,
        i32::MAX,
        GucContext::Sighup,
        GucFlags::UNIT_S,
    );
    // The server refuses a setting of this context once it has started.
    if preloading {
        GucRegistry::define_int_guc(
            c"stis.max_statements",
            c"Number of distinct statements that capture keeps.",
            c"Each takes 2.2 kB of shared memory.",
            &MAX_STATEMENTS,
            100,
            1_000_000,
            GucContext::Postmaster,
            GucFlags::default(),
        );
        // SAFETY: the server copies the name.
        unsafe { pg_sys::MarkGUCPrefixReserved(c"stis".as_ptr()) };
    }
}

pub fn budget_bytes() -> Option<u64> {
    u64::try_from(BUDGET_KB.get()).ok().map(|kilobytes| kilobytes * 1024)
}

pub fn half_life() -> Duration {
    Duration::from_secs(HALF_LIFE_SECONDS.get() as u64)
}

pub fn max_statements() -> usize {
    MAX_STATEMENTS.get() as usize
}
