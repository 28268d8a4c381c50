//! Lets the server call a plain Rust function, whose types are checked against its declaration in sql/.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use pgrx::pg_sys::{self, Datum, Oid};

use super::node::{Node, Ptr};
use super::report::Message;
use super::sandbox::PgResult;
use super::types::{self, FromSql, SqlType, ToSql};
use super::{catalog, version};

/// Exports each body, a `fn(&Call) -> Datum`, under the symbol that sql/ names.
macro_rules! export {
    ($($symbol:ident => $body:expr,)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!("pg_finfo_", stringify!($symbol)))]
            extern "C" fn convention() -> &'static pgrx::pg_sys::Pg_finfo_record {
                &pgrx::pg_sys::Pg_finfo_record { api_version: 1 }
            }

            #[unsafe(no_mangle)]
            unsafe extern "C-unwind" fn $symbol(info: pgrx::pg_sys::FunctionCallInfo) -> pgrx::pg_sys::Datum {
                static CHECKED: std::sync::atomic::AtomicU32 = std::sync::atomic::AtomicU32::new(0);
                // SAFETY: the server is the caller, and passes the running call.
                unsafe { pgrx::pgrx_extern_c_guard(|| $body(&$crate::pg::function::Call::new(info, &CHECKED))) }
            }
        };
    )*};
}
pub(crate) use export;

pub struct Call {
    info: Ptr<pg_sys::FunctionCallInfoBaseData>,
    /// Holds the OID of the last function with this symbol that passed the type check. A function's types can never
    /// change.
    checked: &'static AtomicU32,
}

/// A function that returns a set takes a `ResultSet` after its arguments.
pub struct ResultSet(Ptr<pg_sys::ReturnSetInfo>);

/// The Rust functions that the server can call implement this trait.
pub trait SqlFunction<Parameters> {
    fn invoke(self, call: &Call) -> Datum;
}

pub trait Argument {
    /// `None` marks a parameter that the SQL declaration does not have.
    const TYPES: Option<&'static [Oid]>;

    /// # Safety
    /// If `TYPES` is not `None`, the call's argument at `position` has one of them.
    unsafe fn take(call: &Call, position: usize) -> Self;
}

impl<T: FromSql> Argument for Option<T> {
    const TYPES: Option<&'static [Oid]> = Some(T::TYPES);

    unsafe fn take(call: &Call, position: usize) -> Self {
        // SAFETY: the position is checked against the count, and the caller vouches for the type.
        unsafe {
            let argument = (*call.info.raw()).args.as_slice(call.info.nargs as usize)[position];
            (!argument.isnull).then(|| T::from_sql(argument.value))
        }
    }
}

impl Argument for ResultSet {
    const TYPES: Option<&'static [Oid]> = None;

    unsafe fn take(call: &Call, _position: usize) -> Self {
        // SAFETY: the call is running. The server raises unless it wants a set.
        unsafe { version::start_returning_a_set(call.info.raw()) };
        Self(call.result_info())
    }
}

macro_rules! sql_function {
    ($($name:ident $position:literal),*) => {
        impl<F, R: ToSql + SqlType, $($name: Argument),*> SqlFunction<($($name,)*)> for F
        where
            F: FnOnce($($name),*) -> PgResult<R>,
        {
            fn invoke(self, call: &Call) -> Datum {
                call.check_types(&[$($name::TYPES),*], R::TYPES);
                // SAFETY: the types have just been checked.
                let result = self($(unsafe { $name::take(call, $position) }),*);
                call.finish(result.unwrap_or_else(|error| error.raise()).to_sql())
            }
        }
    };
}

sql_function!();
sql_function!(A 0);
sql_function!(A 0, B 1);
sql_function!(A 0, B 1, C 2);
sql_function!(A 0, B 1, C 2, D 3);
sql_function!(A 0, B 1, C 2, D 3, E 4);
sql_function!(A 0, B 1, C 2, D 3, E 4, G 5);

impl Call {
    /// # Safety
    /// `info` belongs to the running call.
    pub unsafe fn new(info: pg_sys::FunctionCallInfo, checked: &'static AtomicU32) -> Self {
        // SAFETY: the caller vouches that `info` belongs to the running call.
        Self { info: unsafe { Ptr::new(info) }.expect("a call"), checked }
    }

    /// Runs a row-level trigger.
    pub fn trigger(&self, body: fn(Ptr<pg_sys::TriggerData>) -> PgResult<pg_sys::HeapTuple>) -> Datum {
        let trigger = self.info.at(|it| it.context).and_then(Ptr::cast).expect("it is called as a trigger");
        body(trigger).unwrap_or_else(|error| error.raise()).into()
    }

    /// Runs an event trigger on its statement.
    pub fn event_trigger(&self, body: fn(Node) -> PgResult<()>) -> Datum {
        let trigger = self.info.at(|it| it.context).and_then(Ptr::cast::<pg_sys::EventTriggerData>);
        if let Some(statement) = trigger.and_then(|it| it.at(|it| it.parsetree)) {
            body(statement).unwrap_or_else(|error| error.raise());
        }
        Datum::null()
    }

    /// Runs a function that takes one text, and returns a set with columns of its own choosing.
    pub fn records(&self, body: fn(&str, Ptr<pg_sys::ReturnSetInfo>) -> PgResult<()>) -> Datum {
        // The executor reads every set from one call site as if it had the first one's columns.
        // SAFETY: the call only reads the expression that the function is called from.
        if !unsafe { pg_sys::get_fn_expr_arg_stable(self.info.flinfo, 0) } {
            Message::unsupported("the name of a store must be a constant or a parameter")
                .hint("Make one call for each store.")
                .raise();
        }
        (|name: Option<String>| body(&name.unwrap_or_default(), self.result_info())).invoke(self)
    }

    fn result_info(&self) -> Ptr<pg_sys::ReturnSetInfo> {
        self.info.at(|it| it.resultinfo).and_then(Ptr::cast).expect("it is called for a set")
    }

    fn check_types(&self, arguments: &[Option<&[Oid]>], result: &[Oid]) {
        let function = self.info.at(|it| it.flinfo).expect("it is called by its OID");
        if self.checked.load(Relaxed) == function.fn_oid.to_u32() {
            return;
        }
        let mut declared = catalog::signature(function.fn_oid);
        let declared_result = declared.pop().unwrap_or_default();
        for (types, declared) in itertools::zip_eq(arguments.iter().flatten(), declared) {
            types::require_among(types, declared);
        }
        if !function.fn_retset {
            types::require_among(result, declared_result);
        }
        self.checked.store(function.fn_oid.to_u32(), Relaxed);
    }

    fn finish(&self, result: Option<Datum>) -> Datum {
        // SAFETY: the call is running.
        unsafe { (*self.info.raw()).isnull = result.is_none() };
        result.unwrap_or(Datum::null())
    }
}

impl ResultSet {
    /// Columns past the declared ones are left out, so the library also serves the extension's earlier version.
    pub fn push(&self, columns: &[&dyn ToSql]) {
        let descriptor = self.0.at(|it| it.setDesc).expect("a descriptor");
        let cell = |place: usize| {
            types::require_among(columns[place].types(), version::attribute(descriptor, place).atttypid);
            columns[place].to_sql().map_or((Datum::null(), true), |datum| (datum, false))
        };
        let (mut values, mut nulls): (Vec<_>, Vec<_>) = (0..descriptor.natts as usize).map(cell).unzip();
        // SAFETY: the store has been set up, and each of its columns has a value of its type.
        unsafe {
            pg_sys::tuplestore_putvalues(self.0.setResult, descriptor.raw(), values.as_mut_ptr(), nulls.as_mut_ptr())
        };
    }
}
