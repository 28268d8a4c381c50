//! The calling convention of the SQL functions.

use pgrx::pg_sys;

use super::datum::{FromSql, ToSql};
use super::node::{Node, Ptr};
use super::sandbox::Outcome;

/// Exports `$body`, a `fn(&Call) -> Outcome<impl ToSql>`, under the symbol that sql/ names.
macro_rules! sql_function {
    ($symbol:ident, $info:ident, $body:path) => {
        $crate::pg::call::sql_function!($symbol, $info, |info| {
            pgrx::pgrx_extern_c_guard(|| {
                let call = $crate::pg::call::Call::new(info);
                call.finish(&$body(&call).unwrap_or_else(|it| it.raise()))
            })
        });
    };
    // For one that returns no plain value, and so works with the call as the server gives it.
    ($symbol:ident, $info:ident, |$call:ident| $body:expr) => {
        #[unsafe(no_mangle)]
        pub extern "C" fn $info() -> &'static pgrx::pg_sys::Pg_finfo_record {
            &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
        }

        #[unsafe(no_mangle)]
        pub extern "C-unwind" fn $symbol($call: pgrx::pg_sys::FunctionCallInfo) -> pgrx::pg_sys::Datum {
            // SAFETY: the server calls this as sql/ declares it.
            unsafe { $body }
        }
    };
}
pub(crate) use sql_function;

/// Arguments are read, and columns written, with the types that sql/ declares.
pub struct Call(pg_sys::FunctionCallInfo);

impl Call {
    /// # Safety
    /// `info` is that of the running call.
    pub unsafe fn new(info: pg_sys::FunctionCallInfo) -> Self {
        // SAFETY: the caller's.
        unsafe {
            if (*(*info).flinfo).fn_retset {
                super::version::start_returning_a_set(info);
            }
        }
        Self(info)
    }

    pub fn argument<T: FromSql>(&self, position: usize) -> Option<T> {
        // SAFETY: the position is checked against the count, and the type is as declared.
        unsafe {
            let argument = (*self.0).args.as_slice((*self.0).nargs as usize)[position];
            (!argument.isnull).then(|| T::from_sql(argument.value))
        }
    }

    pub fn finish(&self, result: &dyn ToSql) -> pg_sys::Datum {
        let datum = result.to_sql();
        // SAFETY: the call is running.
        unsafe { (*self.0).isnull = datum.is_none() };
        datum.unwrap_or(pg_sys::Datum::null())
    }

    pub fn emit(&self, columns: &[&dyn ToSql]) {
        let cell = |column: &&dyn ToSql| column.to_sql().map_or((pg_sys::Datum::null(), true), |datum| (datum, false));
        let (mut values, mut nulls): (Vec<_>, Vec<_>) = columns.iter().map(cell).unzip();
        // SAFETY: `new` set up the store, and the count is checked.
        unsafe {
            let result = &*(*self.0).resultinfo.cast::<pg_sys::ReturnSetInfo>();
            assert_eq!((*result.setDesc).natts as usize, columns.len(), "the library and its SQL script disagree");
            pg_sys::tuplestore_putvalues(result.setResult, result.setDesc, values.as_mut_ptr(), nulls.as_mut_ptr());
        }
    }
}

/// Runs a trigger for each row.
///
/// # Safety
/// `info` is that of the running call.
pub unsafe fn trigger(
    info: pg_sys::FunctionCallInfo,
    body: fn(Ptr<pg_sys::TriggerData>) -> Outcome<pg_sys::HeapTuple>,
) -> pg_sys::Datum {
    // SAFETY: the caller's.
    unsafe {
        pgrx::pgrx_extern_c_guard(|| {
            let trigger = Ptr::new((*info).context).and_then(Ptr::cast).expect("it is called as a trigger");
            body(trigger).unwrap_or_else(|it| it.raise()).into()
        })
    }
}

/// Runs an event trigger on its statement, unguarded.
///
/// # Safety
/// As for `trigger`.
pub unsafe fn event_trigger(info: pg_sys::FunctionCallInfo, body: fn(Node)) -> pg_sys::Datum {
    // SAFETY: the caller's.
    let trigger = unsafe { Ptr::new((*info).context) }.and_then(Ptr::cast::<pg_sys::EventTriggerData>);
    trigger.and_then(|it| it.at(|it| it.parsetree)).into_iter().for_each(body);
    pg_sys::Datum::null()
}

/// Runs a strict function of one text, which returns a set with columns of its own choosing.
///
/// # Safety
/// As for `trigger`.
pub unsafe fn records(
    info: pg_sys::FunctionCallInfo,
    body: fn(&str, Ptr<pg_sys::ReturnSetInfo>) -> Outcome<()>,
) -> pg_sys::Datum {
    // SAFETY: the caller's.
    unsafe {
        pgrx::pgrx_extern_c_guard(|| {
            let result = Ptr::new((*info).resultinfo).and_then(Ptr::cast).expect("it is called for a set");
            body(&Call(info).argument::<String>(0).unwrap_or_default(), result).unwrap_or_else(|it| it.raise());
            pg_sys::Datum::null()
        })
    }
}
