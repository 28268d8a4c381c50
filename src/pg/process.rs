//! Starts background workers, and does for them what the server does for a client's backend.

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

// The server's own signal handlers must not be wrapped in a guard.
unsafe extern "C-unwind" {
    fn die(signal: c_int);
    fn SignalHandlerForConfigReload(signal: c_int);
}

/// Exports `$body`, a `fn(u64)`, under the symbol that a worker's description names.
macro_rules! worker_main {
    ($symbol:ident, $body:path) => {
        #[unsafe(no_mangle)]
        pub extern "C-unwind" fn $symbol(argument: pgrx::pg_sys::Datum) {
            // SAFETY: the server is the caller, and ends the process after an error.
            unsafe { pgrx::pgrx_extern_c_guard(|| $body(argument.value() as u64)) }
        }
    };
}
pub(crate) use worker_main;

/// Describes a worker that may connect to a database, and so starts only once the server is out of recovery.
pub fn describe(name: &str, symbol: &str) -> BackgroundWorkerBuilder {
    BackgroundWorkerBuilder::new(name).set_library("stis").set_function(symbol).enable_spi_access()
}

/// Stands for a worker that this process started. This process is woken when the worker starts and when it stops.
pub struct Child(Ptr<pg_sys::BackgroundWorkerHandle>);

impl Child {
    /// Returns `None` if all of `max_worker_processes` are taken. It must not be called inside a transaction.
    pub fn start(worker: BackgroundWorkerBuilder, argument: u64) -> Option<Self> {
        let mut worker = (&worker.set_argument(Some(argument.into())).set_notify_pid(own_pid())).into();
        let mut handle = null_mut();
        // SAFETY: the server copies the description, and allocates the handle in the current context.
        unsafe {
            if !pg_sys::RegisterDynamicBackgroundWorker(&mut worker, &mut handle) {
                return None;
            }
            Ptr::new(handle).map(Self)
        }
    }

    /// Ends the worker, whether it has started yet or not.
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

/// Holds the PID of the program that this process has started and not yet waited for, or zero.
static PROGRAM: AtomicI32 = AtomicI32::new(0);

/// Has the program killed and waited for if this process ends first, as after FATAL, which runs no destructor. In a
/// container the postmaster would adopt the program, and take its death for a crash. Only one program is tracked at a
/// time; `None` says that it has been waited for.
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
        // SAFETY: the call only stores the function.
        unsafe { pg_sys::on_proc_exit(Some(reap), pg_sys::Datum::null()) }
    }
}

pub fn own_pid() -> i32 {
    std::process::id() as i32
}

/// Does nothing for a PID of zero, which stands for no process.
pub fn signal(pid: i32, signal: Signal) {
    if pid > 0 {
        // The process may have just ended.
        let _ = kill(Pid::from_raw(pid), signal);
    }
}

/// Connects as the bootstrap superuser. The invalid OID gives the shared catalogs alone.
pub fn connect(database: Oid) {
    // SAFETY: every worker starts with these steps. With `die`, a shutdown interrupts whatever the worker does.
    unsafe {
        version::handle_signal(Signal::SIGTERM as _, die);
        version::handle_signal(Signal::SIGHUP as _, SignalHandlerForConfigReload);
        pg_sys::BackgroundWorkerUnblockSignals();
        pg_sys::BackgroundWorkerInitializeConnectionByOid(database, Oid::INVALID, 0);
    }
}

/// Runs `callback` before the process lets go of shared memory, however it ends short of a crash. `callback` must not
/// raise.
pub fn on_exit(callback: fn()) {
    unsafe extern "C-unwind" fn call(_exit_code: c_int, callback: pg_sys::Datum) {
        // SAFETY: the argument is the function that was stored below.
        unsafe { std::mem::transmute::<usize, fn()>(callback.value())() }
    }
    // SAFETY: the call only stores the two functions.
    unsafe { pg_sys::before_shmem_exit(Some(call), (callback as usize).into()) }
}

/// Changes a setting for the life of the process, overriding whatever was set for the database.
pub fn pin(name: &CStr, value: &CStr) {
    // SAFETY: the server copies both strings.
    unsafe { pg_sys::SetConfigOption(name.as_ptr(), value.as_ptr(), GucContext::PGC_SUSET, GucSource::PGC_S_OVERRIDE) }
}

pub fn limit_lock_waits(time: Duration) {
    pin(c"lock_timeout", &text::encode(&time.as_millis().min(i32::MAX as u128).to_string()));
}

/// Returns whether the process is still among the server's.
pub fn is_present(pid: i32) -> bool {
    // SAFETY: the call only searches the array of processes.
    !unsafe { pg_sys::BackendPidGetProc(pid) }.is_null()
}

/// Sleeps until the process is woken, or for `time` at most.
pub fn wait(time: Duration) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_TIMEOUT | pg_sys::WL_EXIT_ON_PM_DEATH;
    let milliseconds = time.as_micros().div_ceil(1000).min(i32::MAX as u128);
    // SAFETY: the process waits on its own latch.
    unsafe {
        pg_sys::WaitLatch(pg_sys::MyLatch, events as _, milliseconds as _, pg_sys::PG_WAIT_EXTENSION);
        pg_sys::ResetLatch(pg_sys::MyLatch);
    }
    super::check_for_interrupts();
}

/// Also returns when the other end is closed. A cancel ends the wait with its error.
pub fn wait_until_readable(pipe: std::os::fd::RawFd) {
    let events = pg_sys::WL_LATCH_SET | pg_sys::WL_SOCKET_READABLE | pg_sys::WL_EXIT_ON_PM_DEATH;
    // SAFETY: the process waits on its own latch.
    while unsafe { pg_sys::WaitLatchOrSocket(pg_sys::MyLatch, events as _, pipe, -1, pg_sys::PG_WAIT_EXTENSION) } as u32
        & pg_sys::WL_LATCH_SET
        != 0
    {
        wait(Duration::ZERO);
    }
}

/// Returns the directory that the server loads extensions from.
pub fn library_folder() -> std::path::PathBuf {
    // SAFETY: the path is set once, when the server starts.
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

/// Shows the text in `pg_stat_activity`.
pub fn show_activity(activity: &str) {
    let activity = text::encode(activity);
    // SAFETY: the server copies the string.
    unsafe { pg_sys::pgstat_report_activity(pg_sys::BackendState::STATE_RUNNING, activity.as_ptr()) }
}

/// Returns the databases that take connections. It needs a transaction, and scans the catalog itself because a worker
/// without a database cannot run SQL.
pub fn databases() -> Vec<Oid> {
    /// The server's own test for this connection limit came only with 15.4.
    const HALF_DROPPED: i32 = -2;
    let mut found = Vec::new();
    let lock = pg_sys::AccessShareLock as _;
    // SAFETY: each row of the catalog is read before the scan moves on.
    unsafe {
        let catalog = pg_sys::table_open(pg_sys::DatabaseRelationId, lock);
        let scan = pg_sys::table_beginscan_catalog(catalog, 0, null_mut());
        while let Some(tuple) = Ptr::new(pg_sys::heap_getnext(scan, pg_sys::ScanDirection::ForwardScanDirection)) {
            let row = super::node::fixed_part::<pg_sys::FormData_pg_database>(tuple);
            if (*row).datallowconn && (*row).datconnlimit != HALF_DROPPED {
                found.push((*row).oid);
            }
        }
        pg_sys::heap_endscan(scan);
        pg_sys::table_close(catalog, lock);
    }
    found
}

/// Reads a clock that never goes back.
pub fn elapsed_time() -> Duration {
    nix::time::ClockId::CLOCK_MONOTONIC.now().map_or(Duration::ZERO, Duration::from)
}
