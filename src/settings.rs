//! The `stis.*` settings.

use std::ffi::{CStr, CString, c_char, c_void};
use std::hash::BuildHasher;
use std::str::FromStr;
use std::time::Duration;

use learning::LeftOut;
use neural::device::Wish;
use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, PostgresGucEnum, pg_guard, pg_sys};
use tuning::exclusion::Exclusion;
use tuning::window::Window;

use crate::pg::text;

#[derive(Clone, Copy, PartialEq, Hash, PostgresGucEnum)]
pub enum Mode {
    #[name = c"auto"]
    Auto,
    #[name = c"advise"]
    Advise,
    #[name = c"off"]
    Off,
}

impl Mode {
    pub fn name(self) -> &'static str {
        ["auto", "advise", "off"][self as usize]
    }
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

#[derive(Clone, Copy, PostgresGucEnum)]
enum Part {
    #[name = c"nothing"]
    Nothing,
    #[name = c"network"]
    Network,
    #[name = c"policy"]
    Policy,
    #[name = c"policy_training"]
    PolicyTraining,
    #[name = c"plans"]
    Plans,
    #[name = c"calibration"]
    Calibration,
}

type TextSetting = GucSetting<Option<CString>>;

static MODE: GucSetting<Mode> = GucSetting::<Mode>::new(Mode::Auto);
static DEVICE: GucSetting<Device> = GucSetting::<Device>::new(Device::Auto);
static LEFT_OUT: GucSetting<Part> = GucSetting::<Part>::new(Part::Nothing);
static NAPTIME_MS: GucSetting<i32> = GucSetting::<i32>::new(60_000);
static WINDOW: TextSetting = TextSetting::new(Some(c""));
static EXCLUDE: TextSetting = TextSetting::new(Some(c""));
static BUDGET_KB: GucSetting<i32> = GucSetting::<i32>::new(-1);
static HALF_LIFE_SECONDS: GucSetting<i32> = GucSetting::<i32>::new(3 * 86_400);
static MAX_WAIT_MS: GucSetting<i32> = GucSetting::<i32>::new(3_600_000);
static MAX_TRIES: GucSetting<i32> = GucSetting::<i32>::new(5);
static MAX_STATEMENTS: GucSetting<i32> = GucSetting::<i32>::new(10_000);

pub fn define(preloading: bool) {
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
    GucRegistry::define_enum_guc(
        c"stis.debug_leave_out",
        c"The part of a model that is done without.",
        c"For ablations.",
        &LEFT_OUT,
        GucContext::Suset,
        GucFlags::NO_SHOW_ALL,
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
    define_text(
        c"stis.window",
        c"Times of the week at which the worker may build. Empty means always.",
        &WINDOW,
        check_window,
    );
    define_text(c"stis.exclude", c"Tables and schemas that the worker leaves alone.", &EXCLUDE, check_exclusion);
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

type Check = unsafe extern "C-unwind" fn(*mut *mut c_char, *mut *mut c_void, pg_sys::GucSource::Type) -> bool;

fn define_text(name: &'static CStr, description: &'static CStr, setting: &'static TextSetting, check: Check) {
    let (context, flags) = (GucContext::Suset, GucFlags::default());
    // SAFETY: the check is guarded.
    unsafe {
        GucRegistry::define_string_guc_with_hooks(
            name,
            description,
            c"",
            setting,
            context,
            flags,
            Some(check),
            None,
            None,
        )
    }
}

#[pg_guard]
unsafe extern "C-unwind" fn check_window(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: this is the hook.
    unsafe { accepts::<Window>(value, c"Write ranges such as '22:00-06:00' or 'Mon-Fri 01:00-05:00, Sat-Sun'.") }
}

#[pg_guard]
unsafe extern "C-unwind" fn check_exclusion(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: this is the hook.
    unsafe { accepts::<Exclusion>(value, c"Separate names by commas, as in 'public.events, audit.*, staging_*'.") }
}

/// # Safety
/// For a setting's check hook, with its argument.
unsafe fn accepts<T: FromStr<Err = String>>(value: *mut *mut c_char, hint: &CStr) -> bool {
    // SAFETY: the hook is given a pointer to null or a C string.
    let text = unsafe { (*value).as_ref().map(|it| CStr::from_ptr(it).to_string_lossy()) }.unwrap_or_default();
    let Err(cause) = text.parse::<T>() else { return true };
    let cause = CString::new(cause).unwrap_or_default();
    // SAFETY: the server reads both before it resets the context for errors.
    unsafe {
        pg_sys::GUC_check_errdetail_string = pg_sys::MemoryContextStrdup(pg_sys::ErrorContext, cause.as_ptr());
        pg_sys::GUC_check_errhint_string = pg_sys::MemoryContextStrdup(pg_sys::ErrorContext, hint.as_ptr());
    }
    false
}

pub fn mode() -> Mode {
    MODE.get()
}

pub fn device() -> Wish {
    [Wish::Auto, Wish::Cpu, Wish::Cuda][DEVICE.get() as usize]
}

pub fn left_out() -> LeftOut {
    [LeftOut::Nothing, LeftOut::Network, LeftOut::Policy, LeftOut::PolicyTraining, LeftOut::Plans, LeftOut::Nothing]
        [LEFT_OUT.get() as usize]
}

pub fn leaves_out_calibration() -> bool {
    matches!(LEFT_OUT.get(), Part::Calibration)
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

/// Changes with any setting that bears on what the worker does.
pub fn worker_signature() -> u64 {
    rustc_hash::FxBuildHasher.hash_one((mode(), naptime(), WINDOW.get(), EXCLUDE.get(), budget_bytes()))
}

pub fn budget_bytes() -> Option<u64> {
    u64::try_from(BUDGET_KB.get()).ok().map(|kilobytes| kilobytes * 1024)
}

pub fn half_life() -> Duration {
    Duration::from_secs(HALF_LIFE_SECONDS.get() as u64)
}

/// How long the worker keeps an index that has no use, and stays away from one that it reverted.
pub fn patience() -> Duration {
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
