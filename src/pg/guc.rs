//! Handles settings where pgrx has no safe call.

use std::ffi::{CStr, CString, c_char, c_void};
use std::str::FromStr;

use pgrx::{GucContext, GucFlags, GucRegistry, GucSetting, pg_sys};

pub type TextSetting = GucSetting<Option<CString>>;

/// A setting of this type is refused unless it parses.
pub trait Checked: FromStr<Err = String> {
    const HINT: &'static CStr;
}

/// Defines a text setting that only a superuser can set.
pub fn define_text<T: Checked>(name: &'static CStr, description: &'static CStr, setting: &'static TextSetting) {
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
            Some(check::<T>),
            None,
            None,
        )
    }
}

pub fn reserve_prefix(prefix: &CStr) {
    // SAFETY: the server copies the name.
    unsafe { pg_sys::MarkGUCPrefixReserved(prefix.as_ptr()) };
}

pub fn exists(name: &CStr) -> bool {
    // SAFETY: the call only reads the name.
    !unsafe { pg_sys::GetConfigOption(name.as_ptr(), true, false) }.is_null()
}

unsafe extern "C-unwind" fn check<T: Checked>(
    value: *mut *mut c_char,
    _extra: *mut *mut c_void,
    _source: pg_sys::GucSource::Type,
) -> bool {
    // SAFETY: the hook is given a pointer to null or a C string. The server reads the detail and the hint before it
    // resets the context for errors.
    unsafe {
        pgrx::pgrx_extern_c_guard(|| {
            let text = (*value).as_ref().map(|it| CStr::from_ptr(it).to_string_lossy()).unwrap_or_default();
            let Err(cause) = text.parse::<T>() else { return true };
            let cause = CString::new(cause).unwrap_or_default();
            pg_sys::GUC_check_errdetail_string = pg_sys::MemoryContextStrdup(pg_sys::ErrorContext, cause.as_ptr());
            pg_sys::GUC_check_errhint_string = pg_sys::MemoryContextStrdup(pg_sys::ErrorContext, T::HINT.as_ptr());
            false
        })
    }
}
