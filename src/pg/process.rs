//! Background workers: starting them, and what they do that a client's backend gets done for it.

use std::ffi::{CStr, c_int};
use std::ptr::null_mut;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicI32};
use std::time::Duration;

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::Pid;
use pgrx::bgworkers::BackgroundWorkerBuilder;
use pgrx::pg_sys::{self, BgwHandleStatus, GucContext, GucSource, Oid};

use super::node::Ptr;
use super::{text, version};

// The server's own signal handlers, which must not be wrapped in a guard.
unsafe extern "C-unwind" {
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}

/// Exports `$body`, a `fn(u64)`, under the symbol that a worker's description names.
macro_rules! worker_main {
    ($symbol:ident, $body:path) => {
        #[unsafe(no_mangle)]
        pub extern "C-unwind" fn $symbol(argument: pgrx::pg_sys::Datum) {
            // SAFETY: the server calls this, and ends the process after an error.
            unsafe { pgrx::pgrx_extern_c_guard(|| $body(argument.value() as u64)) }
        }
    };
}
pub(crate) use worker_main;

/// A worker that may connect to a database, and so starts only once the server is out of recovery.
pub fn describe(name: &str, symbol: &str) -> BackgroundWorkerBuilder {
    BackgroundWorkerBuilder::new(name).set_library("stis").set_function(symbol).enable_spi_access()
}

/// A worker that this process started. It wakes this process when it starts and when it stops.
pub struct Child(Ptr<pg_sys::BackgroundWorkerHandle>);

impl Child {
    /// `None` if all of `max_worker_processes` are taken. Not for use inside a transaction.
    pub fn start(worker: BackgroundWorkerBuilder, argument: u64) -> Option<Self> {
        let mut worker = (&worker.set_argument(Some(argument.into())).set_notify_pid(own_pid())).into();
        let mut handle = null_mut();
        // SAFETY: the server copies the description, and allocates the handle in the current context.
        unsafe { pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle).then(|| Ptr::new(handle))? }
            .map(Self)
    }

    /// Whether it has started yet or not.
    pub fn end(&self) {
        // SAFETY: the handle is live.
        unsafe { pg_sys::TerminateBackgroundWorker(self.0.raw()) }
    }

    pub fn has_stopped(&self) -> bool {
        // SAFETY: the handle is live.
        unsafe { pg_sys::GetBackgroundWorkerPid(self.0.raw(), &mut 0) == BgwHandleStatus::BGWH_STOPPED }
    }
}

impl Drop for Child {
    fn drop(&mut self) {
        // SAFETY: the handle is live, and not used again.
        unsafe { pg_sys::pfree(self.0.raw().cast()) }
    }
}

/// The program that this process has started and not yet waited for, or zero.
static PROGRAM: AtomicI32 = AtomicI32::new(0);

/// Has it killed and waited for if this process ends first, as after FATAL, which runs no destructor. In a container the
/// postmaster would adopt it, and take its death for a crash. One at a time; `None` says that it has been waited for.
pub fn end_with_this_process(program: Option<&std::process::Child>) {
    unsafe extern "C-unwind" fn reap(_exit_code: c_int, _argument: pg_sys::Datum) {
        if let pid @ 1.. = PROGRAM.swap(0, Relaxed) {
            signal(pid, Signal::SIGKILL);
            while waitpid(Pid::from_raw(pid), None) == Err(Errno::EINTR) {}
        }
    }
    static IS_REGISTERED: AtomicBool = AtomicBool::new(false);
    PROGRAM.store(program.map_or(0, |it| it.id() as i32), Relaxed);
    if !IS_REGISTERED.swap(true, Relaxed) {
        // SAFETY: only stores the function.
        unsafe { pg_sys::on_proc_exit(Some(reap), pg_sys::Datum::null()) }
    }
}

pub fn own_pid() -> i32 {
    std::process::id() as i32
}

/// Zero is no process.
pub fn signal(pid: i32, signal: Signal) {
    if pid > 0 {
        // It may have just ended.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// As the bootstrap superuser. The invalid OID gives the shared catalogs alone.
pub fn connect(database: Oid) {
    // SAFETY: the first steps of a worker. With `die`, a shutdown interrupts whatever it does.
    unsafe {
        version::handle_signal(Signal::SIGTERM as _, die);
        version::handle_signal(Signal::SIGHUP as _, SignalHandlerForConfigReload);
        pg_sys::BackgroundWorkerUnblockSignals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, 0);
    }
}

/// Before the process lets go of shared memory, however it ends short of a crash. `callback` must not raise.
pub fn on_exit(callback: fn()) {
    unsafe extern "C-unwind" fn call(_exit_code: c_int, callback: pg_sys::Datum) {
        // SAFETY: the argument is the function that was stored below.
        unsafe { std::mem::transmute::<usize, fn()>(callback.value())() }
    }
    // SAFETY: this only stores the two functions.
    unsafe { pg_sys::before_shmem_exit(Some(call), (callback as usize).into()) }
}

/// For the life of the process, over whatever was set for the database.
pub fn pin(name: &CStr, value: &CStr) {
    // SAFETY: the server copies both strings.
    unsafe { pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), GucContext::PGC_SUSET, GucSource::PGC_S_OVERRIDE) }
}

pub fn limit_lock_waits(time: Duration) {
    pin(c"lock_timeout", &text::encode(&time.as_millis().min(i32::MAX as u128).to_string()));
}

/// Whether the process is still among the server's.
pub fn is_present(pid: i32) -> bool {
    // SAFETY: only searches the array of processes.
    !unsafe { pg_sys::BackendPidGetProc(pid) }.is_null()
}

/// Until woken, or for `time` at most.
pub fn wait(time: Duration) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    let milliseconds = time.as_micros().div_ceil(1000).min(i32::MAX as u128);
    // SAFETY: the process's own latch.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as _, milliseconds as _, pg_sys::PG_WAIT_EXTENSION);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    super::check_for_interrupts();
}

/// Or until the other end is closed. A cancel ends the wait with its error.
pub fn wait_until_readable(pipe: std::os::fd::RawFd) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_SOCKET_READABLE | pg_sys::WL_EXIT_ON_PM_DEATH;
    // SAFETY: the process's own latch.
    while unsafe { pg_sys::WaitLatchOrSocket(pg_sys::MyLatch, events as _, pipe, -1, pg_sys::PG_WAIT_EXTENSION) } as u32
        & pg_sys::WL_LATCH_SET
        != 0
    {
        wait(Duration::ZERO);
    }
}

/// Where the server loads extensions from.
pub fn library_folder() -> std::path::PathBuf {
    // SAFETY: set once, when the server starts.
    let path = unsafe { CStr::from_ptr((&raw const pg_sys::pkglib_path).cast()) };
    <std::ffi::OsStr as std::os::unix::ffi::OsStrExt>::from_bytes(path.to_bytes()).into()
}

/// Returns whether a reload had been asked for.
pub fn reload_settings() -> bool {
    // SAFETY: the flag is written by a signal handler on this thread.
    unsafe {
        let is_due = (&raw const pg_sys::ConfigReloadPending).read_volatile() != 0;
        if is_due {
            (&raw mut pg_sys::ConfigReloadPending).write_volatile(0);
            pg_sys::ProcessConfigFile(GucContext::PGC_SIGHUP);
        }
        is_due
    }
}

/// In `pg_stat_activity`.
pub fn show_activity(activity: &str) {
    let activity = text::encode(activity);
    // SAFETY: the server copies the string.
    unsafe { pg_sys::pgstat_report_activity(pg_sys::BackendState::STATE_RUNNING, activity.as_ptr()) }
}

/// Those that take connections. For use inside a transaction; a worker without a database cannot run SQL.
pub fn databases() -> Vec<Oid> {
    /// The server's own test for this came only with 15.4.
    const HALF_DROPPED: i32 = -2;
    let (mut found, lock) = (Vec::new(), pg_sys::AccessShareLock as _);
    // SAFETY: a scan of a catalog, whose rows are read before it moves on.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, lock);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        while let Some(tuple) = Ptr::new(pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection)) {
            let row = super::node::fixed_part::<pg_sys::FormData_pg_database>(tuple);
            found.extend(((*row).datallowconn && (*row).datconnlimit != HALF_DROPPED).then_some((*row).oid));
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, lock);
    }
    found
}
