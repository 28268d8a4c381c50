//! Defines and reads the `stis.*` settings.

use std::ffi::CStr;
use std::hash::BuildHasher;
use std::time::Duration;

use neural::device::DevicePreference;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum};
use tuning::exclusion::Exclusion;
use tuning::window::Window;

use crate::pg::guc::{self, Checked, TextSetting};
use crate::pg::{self, text};

#[derive(Clone, Copy, PartialEq, Hash, PostgresGucEnum, strum::IntoStaticStr)]
#[strum(serialize_all = "lowercase")]
pub enum Mode {
    #[name = c"auto"]
    Auto,
    #[name = c"advise"]
    Advise,
    #[name = c"off"]
    Off,
}

#[derive(Clone, Copy, PostgresGucEnum)]
enum Device {
    #[name = c"auto"]
    Auto,
    #[name = c"cpu"]
    Cpu,
    #[name = c"cuda"]
    Cuda,
}

static MODE: GucSetting<Mode> = GucSetting::<Mode>::new(Mode::Auto);
static DEVICE: GucSetting<Device> = GucSetting::<Device>::new(Device::Auto);
static NAPTIME_MS: GucSetting<i32> = GucSetting::<i32>::new(60_000);
static WINDOW: TextSetting = TextSetting::new(Some(c""));
static EXCLUDE: TextSetting = TextSetting::new(Some(c""));
static BUDGET_KB: GucSetting<i32> = GucSetting::<i32>::new(-1);
static HALF_LIFE_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(3 * 86_400);
static MAX_WAIT_MS: GucSetting<i32> = GucSetting::<i32>::new(3_600_000);
static MAX_TRIES: GucSetting<i32> = GucSetting::<i32>::new(5);
static MAX_STATEMENTS: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub fn define() {
    GucRegistry::define_enum_guc(
        c"stis.mode",
        c"What stis does by itself.",
        c"auto builds and drops indexes, advise only says what it would do, and off also stops capture.",
        &MODE,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_enum_guc(
        c"stis.device",
        c"Where models are trained.",
        c"Without a GPU that works, the CPU is used.",
        &DEVICE,
        GucContext::Suset,
        GucFlags::default(),
    );
    GucRegistry::define_int_guc(
        c"stis.naptime",
        c"Time between the worker's looks at a database.",
        c"",
        &NAPTIME_MS,
        100,
        86_400_000,
        GucContext::Suset,
        GucFlags::UNIT_MS,
    );
    guc::define_text::<Window>(
        c"stis.window",
        c"Times of the week at which the worker may build. Empty means always.",
        &WINDOW,
    );
    guc::define_text::<Exclusion>(c"stis.exclude", c"Tables and schemas that the worker leaves alone.", &EXCLUDE);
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
    GucRegistry::define_int_guc(
        c"stis.max_wait",
        c"Wait after which a queued item is overdue.",
        c"Overdue items get every second turn that no alarm needs, the oldest first.",
        &MAX_WAIT_MS,
        0,
        i32::MAX,
        GucContext::Userset,
        GucFlags::UNIT_MS,
    );
    GucRegistry::define_int_guc(
        c"stis.max_tries",
        c"Leases that a queued item gets before it is set aside.",
        c"",
        &MAX_TRIES,
        1,
        1_000_000,
        GucContext::Userset,
        GucFlags::default(),
    );
    // The server refuses a setting of this context once it has started.
    if pg::is_preloading() {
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
        guc::reserve_prefix(c"stis");
    }
}

impl Checked for Window {
    const HINT: &'static CStr = c"Write ranges such as '22:00-06:00' or 'Mon-Fri 01:00-05:00, Sat-Sun'.";
}

impl Checked for Exclusion {
    const HINT: &'static CStr = c"Separate names by commas, as in 'public.events, audit.*, staging_*'.";
}

pub fn mode() -> Mode {
    MODE.get()
}

pub fn device() -> DevicePreference {
    [DevicePreference::Auto, DevicePreference::Cpu, DevicePreference::Cuda][DEVICE.get() as usize]
}

pub fn naptime() -> Duration {
    Duration::from_millis(NAPTIME_MS.get() as u64)
}

pub fn window() -> Window {
    WINDOW.get().unwrap_or_default().to_string_lossy().parse().expect("the setting was checked")
}

pub fn exclusion() -> Exclusion {
    text::decode(EXCLUDE.get().unwrap_or_default().as_bytes()).parse().expect("the setting was checked")
}

/// Returns a hash that changes with any setting that bears on what the worker does.
pub fn worker_signature() -> u64 {
    rustc_hash::FxBuildHasher.hash_one((mode(), naptime(), WINDOW.get(), EXCLUDE.get(), budget_bytes()))
}

pub fn budget_bytes() -> Option<u64> {
    u64::try_from(BUDGET_KB.get()).ok().map(|kilobytes| kilobytes * 1024)
}

pub fn half_life() -> Duration {
    Duration::from_secs(HALF_LIFE_SECONDS.get() as u64)
}

/// Returns how long the worker keeps an unused index, and how long it refrains from rebuilding one that it reverted.
pub fn expiry() -> Duration {
    half_life() * 3
}

pub fn max_wait() -> Duration {
    Duration::from_millis(MAX_WAIT_MS.get() as u64)
}

pub fn max_tries() -> u32 {
    MAX_TRIES.get() as u32
}

pub fn max_statements() -> usize {
    MAX_STATEMENTS.get() as usize
}
