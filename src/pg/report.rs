//! Sends messages to the client and the log.

use std::ffi::{c_char, c_int};
use std::ptr::null;

use pgrx::PgSqlErrorCode;
use pgrx::pg_sys::panic::{CaughtError, ErrorReportWithLevel};
use pgrx::pg_sys::{self, ffi::pg_guard_ffi_boundary};

use super::text::encode;

// pgrx's own reporting assumes that the database is in UTF-8.
unsafe extern "C-unwind" {
    fn errstart(level: c_int, domain: *const c_char) -> bool;
    fn errcode(code: c_int) -> c_int;
    fn errmsg_internal(format: *const c_char, ...) -> c_int;
    fn errdetail_internal(format: *const c_char, ...) -> c_int;
    fn errhint(format: *const c_char, ...) -> c_int;
    fn errfinish(file: *const c_char, line: c_int, function: *const c_char);
}

/// Ends the process without allocating anything.
#[cold]
pub fn exit_for_lack_of_memory() -> ! {
    // SAFETY: the `ereport` macro makes the same calls. At this level the last one ends the process.
    unsafe {
        errstart(pg_sys::FATAL as c_int, null());
        errcode(PgSqlErrorCode::ERRCODE_OUT_OF_MEMORY as c_int);
        errmsg_internal(c"out of memory in stis".as_ptr());
        errfinish(c"stis".as_ptr(), 0, c"stis".as_ptr());
    }
    std::process::abort()
}

#[derive(Clone, Debug)]
pub struct Message {
    pub code: PgSqlErrorCode,
    pub text: String,
    pub detail: Option<String>,
    pub hint: Option<String>,
}

pub fn contents(caught: &CaughtError) -> &ErrorReportWithLevel {
    let (CaughtError::PostgresError(error)
    | CaughtError::ErrorReport(error)
    | CaughtError::RustPanic { ereport: error, .. }) = caught;
    error
}

impl From<&CaughtError> for Message {
    fn from(caught: &CaughtError) -> Self {
        let error = contents(caught);
        let (detail, hint) = (error.detail().map(String::from), error.hint().map(String::from));
        Self { code: error.sql_error_code(), text: error.message().into(), detail, hint }
    }
}

impl Message {
    pub fn new(code: PgSqlErrorCode, text: impl Into<String>) -> Self {
        Self { code, text: text.into(), detail: None, hint: None }
    }

    pub fn plain(text: impl Into<String>) -> Self {
        Self::new(PgSqlErrorCode::ERRCODE_SUCCESSFUL_COMPLETION, text)
    }

    pub fn bad_argument(name: &str, cause: impl std::fmt::Display) -> Self {
        Self::new(PgSqlErrorCode::ERRCODE_INVALID_PARAMETER_VALUE, format!("invalid argument \"{name}\": {cause}"))
    }

    pub fn unsupported(text: impl Into<String>) -> Self {
        Self::new(PgSqlErrorCode::ERRCODE_FEATURE_NOT_SUPPORTED, text)
    }

    /// Attributes the error to an argument, and keeps its SQLSTATE.
    pub fn in_argument(self, name: &str) -> Self {
        Self { text: Self::bad_argument(name, &self.text).text, ..self }
    }

    pub fn detail(self, detail: impl Into<String>) -> Self {
        Self { detail: Some(detail.into()), ..self }
    }

    pub fn hint(self, hint: impl Into<String>) -> Self {
        Self { hint: Some(hint.into()), ..self }
    }

    /// Returns the text followed by its detail.
    pub fn in_full(&self) -> String {
        itertools::join([Some(&self.text), self.detail.as_ref()].into_iter().flatten(), ": ")
    }

    pub fn is_cancel(&self) -> bool {
        self.code == PgSqlErrorCode::ERRCODE_QUERY_CANCELED
    }

    /// Returns whether the error is a data exception, the class of errors that quote values.
    pub fn is_about_data(&self) -> bool {
        const CLASS_BITS: i32 = (1 << 12) - 1;
        self.code as i32 & CLASS_BITS == PgSqlErrorCode::ERRCODE_DATA_EXCEPTION as i32
    }

    pub fn notice(&self) {
        self.send(pg_sys::NOTICE);
    }

    pub fn log(&self) {
        self.send(pg_sys::LOG_SERVER_ONLY);
    }

    pub fn debug(&self) {
        self.send(pg_sys::DEBUG1);
    }

    pub fn raise(&self) -> ! {
        self.send(pg_sys::PGERROR);
        unreachable!("an error does not return")
    }

    fn send(&self, level: u32) {
        let text = encode(&self.text);
        let detail = self.detail.as_deref().map(encode);
        let hint = self.hint.as_deref().map(encode);
        // SAFETY: the `ereport` macro makes the same calls in the same order. The strings outlive the guard.
        unsafe {
            pg_guard_ffi_boundary(|| {
                if errstart(level as c_int, null()) {
                    errcode(self.code as c_int);
                    errmsg_internal(c"%s".as_ptr(), text.as_ptr());
                    if let Some(detail) = &detail {
                        errdetail_internal(c"%s".as_ptr(), detail.as_ptr());
                    }
                    if let Some(hint) = &hint {
                        errhint(c"%s".as_ptr(), hint.as_ptr());
                    }
                    errfinish(c"stis".as_ptr(), 0, c"stis".as_ptr());
                }
            });
        }
    }
}
