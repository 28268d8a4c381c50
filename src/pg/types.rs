//! Converts between Rust values and SQL values, and says which SQL types go with each Rust type.
//!
//! pgrx converts the numbers. It cannot do more here, because it panics on any text outside ASCII unless the database
//! is in UTF-8. Nor can `#[pg_extern]` and its SPI stand in for `function` and `spi`: the first exports other symbols
//! than the released script names, and the second takes a transaction ID for any statement that needs a new snapshot.

use std::time::Duration;

use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{FromDatum, IntoDatum};

use super::datum::{Layout, make_array};
use super::node::Ptr;
use super::text;

pub trait SqlType {
    /// These SQL types share the Rust type's representation. A parameter is sent as the first.
    const TYPES: &'static [Oid];
}

/// Gives a trait object the `TYPES` of its value.
pub trait Typed {
    fn types(&self) -> &'static [Oid];
}

impl<T: SqlType> Typed for T {
    fn types(&self) -> &'static [Oid] {
        T::TYPES
    }
}

pub trait FromSql: SqlType + Sized {
    /// # Safety
    /// `datum` is not null, and has one of `TYPES`.
    unsafe fn from_sql(datum: Datum) -> Self;
}

pub trait ToSql: Typed {
    /// Returns `None` for NULL.
    fn to_sql(&self) -> Option<Datum>;
}

/// An SQL array can hold NULLs.
pub type Array<T> = Vec<Option<T>>;

/// Maps to `timestamptz`.
#[derive(Clone, Copy, Default)]
pub struct Timestamp(pub traffic::Microseconds);

/// Holds a copy of a `bytea`.
#[derive(Default)]
pub struct Bytes(pub Vec<u8>);

/// Holds the text of a `jsonb`.
pub struct Json<'a>(pub &'a str);

/// Points to a live `bytea` or `text` where the server has it, perhaps compressed or out of line.
#[derive(Clone, Copy)]
pub struct Blob(Datum);

impl Blob {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into_datum().expect("it is not null"))
    }

    pub fn of_text(text: &str) -> Self {
        Self::new(text::encode(text).as_bytes())
    }

    /// Returns the full size in bytes, without detoasting the value.
    pub fn size(self) -> u32 {
        // SAFETY: the datum is a live varlena, whose header gives its size.
        (unsafe { pg_sys::toast_raw_datum_size(self.0) } - pg_sys::VARHDRSZ as usize) as u32
    }

    /// The part is in memory and not compressed, and lives only for the call.
    pub fn with_part<T>(self, range: std::ops::Range<u32>, work: impl FnOnce(Self) -> T) -> T {
        let whole = self.0.cast_mut_ptr();
        // SAFETY: both calls return the value itself or a copy, which is freed after its use.
        unsafe {
            let part = match range == (0..self.size()) {
                true => pg_sys::pg_detoast_datum_packed(whole),
                false => pg_sys::pg_detoast_datum_slice(whole, range.start as _, range.len() as _),
            };
            let result = work(Self(part.into()));
            if part != whole {
                pg_sys::pfree(part.cast());
            }
            result
        }
    }
}

macro_rules! sql_types {
    ($($name:ty: $($oid:ident)|+,)*) => {
        $(impl SqlType for $name {
            const TYPES: &'static [Oid] = &[$(pg_sys::$oid),+];
        })*
    };
}

sql_types! {
    (): VOIDOID,
    bool: BOOLOID,
    i32: INT4OID,
    i64: INT8OID,
    f64: FLOAT8OID,
    Oid: OIDOID | REGCLASSOID | REGROLEOID,
    &str: TEXTOID,
    String: TEXTOID,
    &[u8]: BYTEAOID,
    Bytes: BYTEAOID,
    Blob: BYTEAOID | TEXTOID,
    Json<'_>: JSONBOID,
    Timestamp: TIMESTAMPTZOID,
    Duration: INTERVALOID,
    pg_sys::Interval: INTERVALOID,
}

impl<T: SqlType> SqlType for Option<T> {
    const TYPES: &'static [Oid] = T::TYPES;
}

macro_rules! converted_by_pgrx {
    ($($name:ty),*) => {$(
        impl FromSql for $name {
            unsafe fn from_sql(datum: Datum) -> Self {
                // SAFETY: the caller vouches for the type.
                unsafe { Self::from_datum(datum, false) }.unwrap_or_default()
            }
        }

        impl ToSql for $name {
            fn to_sql(&self) -> Option<Datum> {
                self.into_datum()
            }
        }
    )*};
}

converted_by_pgrx!(bool, i32, i64, f64);

impl FromSql for Oid {
    unsafe fn from_sql(datum: Datum) -> Self {
        Self::from(datum.value() as u32)
    }
}

/// pgrx would turn the invalid OID into NULL, but the catalogs store it as zero.
impl ToSql for Oid {
    fn to_sql(&self) -> Option<Datum> {
        Some((*self).into())
    }
}

macro_rules! arrays {
    ($($element:ty: $($oid:ident)|+,)*) => {$(
        sql_types!(Vec<$element>: $($oid)|+, Array<$element>: $($oid)|+,);

        impl ToSql for Vec<$element> {
            fn to_sql(&self) -> Option<Datum> {
                let values: Vec<Datum> = self.iter().map(|it| it.to_sql().unwrap_or(Datum::null())).collect();
                let element = <$element>::TYPES[0];
                // SAFETY: each value was just made with that type.
                Some(unsafe { make_array(&values, element, Layout::of(element)) })
            }
        }
    )*};
}

arrays! {
    i64: INT8ARRAYOID,
    f64: FLOAT8ARRAYOID,
    Oid: OIDARRAYOID | REGCLASSARRAYOID,
    String: TEXTARRAYOID,
    Blob: BYTEAARRAYOID,
}

impl<T: FromSql> FromSql for Array<T>
where
    Self: SqlType,
{
    unsafe fn from_sql(datum: Datum) -> Self {
        let (mut values, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
        // SAFETY: the caller vouches for the type, and the server fills both arrays with `count` entries.
        unsafe {
            let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
            let element = (*array).elemtype;
            let Layout { length, by_value, alignment } = Layout::of(element);
            let (length, alignment) = (length.into(), alignment as _);
            pg_sys::deconstruct_array(array, element, length, by_value, alignment, &mut values, &mut nulls, &mut count);
            (0..count as usize).map(|at| (!*nulls.add(at)).then(|| T::from_sql(*values.add(at)))).collect()
        }
    }
}

impl FromSql for String {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller vouches for the type.
        unsafe { text::read(pg_sys::text_to_cstring(datum.cast_mut_ptr())) }.unwrap_or_default()
    }
}

impl FromSql for Bytes {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller vouches for the type.
        Self(unsafe { Vec::from_datum(datum, false) }.unwrap_or_default())
    }
}

impl FromSql for Blob {
    unsafe fn from_sql(datum: Datum) -> Self {
        Self(datum)
    }
}

impl FromSql for Timestamp {
    unsafe fn from_sql(datum: Datum) -> Self {
        Self(datum.value() as _)
    }
}

impl FromSql for pg_sys::Interval {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller vouches for the type.
        unsafe { *datum.cast_mut_ptr() }
    }
}

impl<T: ToSql + SqlType> ToSql for Option<T> {
    fn to_sql(&self) -> Option<Datum> {
        self.as_ref()?.to_sql()
    }
}

impl ToSql for () {
    fn to_sql(&self) -> Option<Datum> {
        Some(Datum::null())
    }
}

impl ToSql for &str {
    fn to_sql(&self) -> Option<Datum> {
        // SAFETY: the server copies the string.
        Some(unsafe { pg_sys::cstring_to_text(text::encode(self).as_ptr()) }.into())
    }
}

impl ToSql for String {
    fn to_sql(&self) -> Option<Datum> {
        self.as_str().to_sql()
    }
}

impl ToSql for &[u8] {
    fn to_sql(&self) -> Option<Datum> {
        self.into_datum()
    }
}

impl ToSql for Blob {
    fn to_sql(&self) -> Option<Datum> {
        Some(self.0)
    }
}

impl ToSql for Json<'_> {
    fn to_sql(&self) -> Option<Datum> {
        let (function, text) = (pg_sys::F_JSONB_IN.into(), text::encode(self.0));
        // SAFETY: the function only reads the string.
        Some(unsafe { pg_sys::OidInputFunctionCall(function, text.as_ptr().cast_mut(), Oid::INVALID, -1) })
    }
}

impl ToSql for Timestamp {
    fn to_sql(&self) -> Option<Datum> {
        self.0.to_sql()
    }
}

impl ToSql for Duration {
    fn to_sql(&self) -> Option<Datum> {
        let time = self.as_micros().min(i64::MAX as u128 - 1) as i64;
        Some(Ptr::allocate(pg_sys::Interval { time, day: 0, month: 0 }).raw().into())
    }
}

/// A mismatch is a bug in stis, and must not become a read of the wrong memory.
#[track_caller]
pub(super) fn require_among(types: &[Oid], actual: Oid) {
    assert!(types.contains(&actual), "stis expected the type {} and met {}", types[0].to_u32(), actual.to_u32());
}
