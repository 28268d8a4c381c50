//! Values as the server holds them.

use std::hash::BuildHasher;

use pgrx::pg_sys::{self, Datum, Oid};
use pgrx::{FromDatum, IntoDatum};

use super::{ffi, text};

/// How a type is stored.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// -1 for a value that starts with its length.
    pub length: i16,
    pub by_value: bool,
    pub alignment: u8,
}

impl Layout {
    pub fn of(type_oid: Oid) -> Self {
        let (mut length, mut by_value, mut alignment) = (0, false, 0);
        // SAFETY: a catalog look-up.
        unsafe { pg_sys::get_typlenbyvalalign(type_oid, &mut length, &mut by_value, &mut alignment) };
        Self { length, by_value, alignment: alignment as u8 }
    }

    pub fn alignment_bytes(self) -> u32 {
        match self.alignment {
            pg_sys::TYPALIGN_DOUBLE => 8,
            pg_sys::TYPALIGN_INT => 4,
            pg_sys::TYPALIGN_SHORT => 2,
            _ => 1,
        }
    }
}

/// A live value that is not null.
#[derive(Clone, Copy)]
pub struct Value {
    pub datum: Datum,
    layout: Layout,
}

impl Value {
    /// # Safety
    /// `datum` has this layout and outlives the result.
    pub unsafe fn new(datum: Datum, layout: Layout) -> Self {
        Self { datum, layout }
    }

    /// Its bytes where it is: for a value stored out of line, those of the pointer.
    pub fn bytes(&self) -> &[u8] {
        if self.layout.by_value {
            // SAFETY: a datum is a plain word.
            return unsafe { std::slice::from_raw_parts((&raw const self.datum).cast(), size_of::<Datum>()) };
        }
        // SAFETY: the promise made to `new`.
        unsafe {
            let size = match self.layout.length {
                -1 => pg_sys::VARSIZE_ANY!(self.datum.cast_mut_ptr::<pg_sys::varlena>()).get() as usize,
                length => ffi::datumGetSize(self.datum, false, length.into()),
            };
            std::slice::from_raw_parts(self.datum.cast_mut_ptr(), size)
        }
    }

    pub fn hash(&self) -> u32 {
        let word = self.layout.by_value.then(|| rustc_hash::FxBuildHasher.hash_one(self.datum.value()));
        let hash = word.unwrap_or_else(|| rustc_hash::FxBuildHasher.hash_one(self.bytes()));
        (hash ^ hash >> 32) as u32
    }

    fn is_external(&self) -> bool {
        // SAFETY: the promise made to `new`.
        self.layout.length == -1 && unsafe { pg_sys::VARATT_IS_1B_E!(self.datum.cast_mut_ptr::<pg_sys::varlena>()) }
    }

    /// The bytes that it takes inside a tuple.
    pub fn stored_size(&self) -> usize {
        const LONGEST_SHORT: usize = 127;
        match self.layout.length {
            // SAFETY: the promise made to `new`.
            -1 if self.is_external() => 4 + unsafe { pg_sys::toast_datum_size(self.datum) },
            -1 => {
                // SAFETY: the promise made to `new`.
                let short = 1 + unsafe {
                    pg_sys::VARSIZE_ANY_EXHDR!(self.datum.cast_mut_ptr::<pg_sys::varlena>()).get() as usize
                };
                if short <= LONGEST_SHORT { short } else { self.bytes().len() }
            }
            length if length > 0 => length as usize,
            _ => self.bytes().len(),
        }
    }

    /// Its size once fetched and decompressed.
    pub fn full_size(&self) -> usize {
        // SAFETY: the promise made to `new`.
        if self.layout.length == -1 { unsafe { pg_sys::toast_raw_datum_size(self.datum) } } else { self.stored_size() }
    }

    /// Bytes that stand by themselves, uncompressed and with a full header.
    pub fn flattened(&self) -> Vec<u8> {
        if self.layout.length != -1 {
            return self.bytes().to_vec();
        }
        // SAFETY: the result is a value of the same type.
        unsafe { Self::new(pg_sys::pg_detoast_datum(self.datum.cast_mut_ptr()).into(), self.layout) }.bytes().to_vec()
    }

    /// Bytes that stand by themselves; `None` if getting them would mean reading a table.
    pub fn detached(&self) -> Option<Vec<u8>> {
        if !self.is_external() {
            return Some(self.bytes().to_vec());
        }
        if self.bytes()[1] & !1 != pg_sys::vartag_external::VARTAG_EXPANDED_RO as u8 {
            return None;
        }
        // SAFETY: an expanded object flattens in memory, to a value of the same type.
        let flat = unsafe { Self::new(pg_sys::detoast_external_attr(self.datum.cast_mut_ptr()).into(), self.layout) };
        Some(flat.bytes().to_vec())
    }
}

/// Values from `Value::flattened`, in memory of their own that is aligned for any type.
pub struct Held {
    words: Vec<u64>,
    /// `None` is NULL.
    starts: Vec<Option<usize>>,
    by_value: bool,
}

impl Held {
    pub fn new<'a>(layout: Layout, values: impl Iterator<Item = Option<&'a [u8]>>) -> Self {
        let mut words = Vec::new();
        let mut append = |bytes: &[u8]| {
            let start = words.len();
            words.extend(
                bytes
                    .chunks(8)
                    .map(|it| u64::from_ne_bytes(std::array::from_fn(|at| it.get(at).copied().unwrap_or(0)))),
            );
            start
        };
        let starts = values.map(|value| value.map(&mut append)).collect();
        Self { words, starts, by_value: layout.by_value }
    }

    pub fn get(&self, number: usize) -> Option<Datum> {
        let words = &self.words[self.starts[number]?..];
        Some(if self.by_value { words[0].into() } else { words.as_ptr().into() })
    }
}

/// A Rust value for an SQL argument or column.
pub trait FromSql: Sized {
    /// # Safety
    /// `datum` is not null and has the matching SQL type.
    unsafe fn from_sql(datum: Datum) -> Self;
}

pub trait ToSql {
    fn to_sql(&self) -> Option<Datum>;
}

macro_rules! plain_values {
    ($($name:ty),*) => {$(
        impl FromSql for $name {
            unsafe fn from_sql(datum: Datum) -> Self {
                // SAFETY: the caller's.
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

plain_values!(bool, i32, i64, f64, Oid);

impl FromSql for String {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller's.
        unsafe { text::read(pg_sys::text_to_cstring(datum.cast_mut_ptr())) }.unwrap_or_default()
    }
}

/// A `bytea`.
#[derive(Default)]
pub struct Bytes(pub Vec<u8>);

impl FromSql for Bytes {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller's.
        Self(unsafe { Vec::from_datum(datum, false) }.unwrap_or_default())
    }
}

/// A live `bytea` or `text`, where the server has it: perhaps compressed, or out of line.
#[derive(Clone, Copy)]
pub struct Blob(Datum);

impl Blob {
    pub fn new(bytes: &[u8]) -> Self {
        Self(bytes.into_datum().expect("it is not null"))
    }

    pub fn of_text(text: &str) -> Self {
        Self::new(text::encode(text).as_bytes())
    }

    /// Reads none of it.
    pub fn size(self) -> u32 {
        // SAFETY: it starts with its length.
        (unsafe { pg_sys::toast_raw_datum_size(self.0) } - pg_sys::VARHDRSZ as usize) as u32
    }

    /// The part is in memory and not compressed, and lives only for the call.
    pub fn with_part<T>(self, range: std::ops::Range<u32>, work: impl FnOnce(Self) -> T) -> T {
        let whole = self.0.cast_mut_ptr();
        // SAFETY: both return the value itself or a copy, which is freed after its use.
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

impl FromSql for Blob {
    unsafe fn from_sql(datum: Datum) -> Self {
        Self(datum)
    }
}

impl ToSql for Blob {
    fn to_sql(&self) -> Option<Datum> {
        Some(self.0)
    }
}

/// A `void`.
impl ToSql for () {
    fn to_sql(&self) -> Option<Datum> {
        Some(Datum::null())
    }
}

/// An `interval`.
impl ToSql for std::time::Duration {
    fn to_sql(&self) -> Option<Datum> {
        let time = self.as_micros().min(i64::MAX as u128 - 1) as i64;
        Some(super::node::Ptr::allocate(pg_sys::Interval { time, day: 0, month: 0 }).raw().into())
    }
}

impl FromSql for pg_sys::Interval {
    unsafe fn from_sql(datum: Datum) -> Self {
        // SAFETY: the caller's.
        unsafe { *datum.cast_mut_ptr() }
    }
}

impl<T: FromSql> FromSql for Vec<Option<T>> {
    unsafe fn from_sql(datum: Datum) -> Self {
        let (mut values, mut nulls, mut count) = (std::ptr::null_mut(), std::ptr::null_mut(), 0);
        // SAFETY: the caller's; the server fills both arrays with `count` entries.
        unsafe {
            let array = pg_sys::pg_detoast_datum(datum.cast_mut_ptr()).cast::<pg_sys::ArrayType>();
            let (element, Layout { length, by_value, alignment }) = ((*array).elemtype, Layout::of((*array).elemtype));
            let (length, alignment) = (length.into(), alignment as _);
            pg_sys::deconstruct_array(array, element, length, by_value, alignment, &mut values, &mut nulls, &mut count);
            (0..count as usize).map(|at| (!*nulls.add(at)).then(|| T::from_sql(*values.add(at)))).collect()
        }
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

impl<T: ToSql> ToSql for Option<T> {
    fn to_sql(&self) -> Option<Datum> {
        self.as_ref()?.to_sql()
    }
}

/// The text of a `jsonb`.
pub struct Json<'a>(pub &'a str);

impl ToSql for Json<'_> {
    fn to_sql(&self) -> Option<Datum> {
        // SAFETY: the function reads a C string.
        Some(unsafe {
            pg_sys::OidInputFunctionCall(
                pg_sys::F_JSONB_IN.into(),
                text::encode(self.0).as_ptr().cast_mut(),
                Oid::INVALID,
                -1,
            )
        })
    }
}

macro_rules! arrays {
    ($($name:ty: $element:ident),*) => {$(
        impl ToSql for Vec<$name> {
            fn to_sql(&self) -> Option<Datum> {
                let values: Vec<Datum> = self.iter().filter_map(ToSql::to_sql).collect();
                // SAFETY: each was just made with that type.
                Some(unsafe { make_array(&values, pg_sys::$element, Layout::of(pg_sys::$element)) })
            }
        }
    )*};
}

arrays!(String: TEXTOID, f64: FLOAT8OID, i64: INT8OID);

/// # Safety
/// `values` have this type and layout.
pub unsafe fn make_array(values: &[Datum], element: Oid, layout: Layout) -> Datum {
    let (values, count) = (values.as_ptr().cast_mut(), values.len() as i32);
    // SAFETY: the caller's; the server only reads them.
    unsafe {
        pg_sys::construct_array(values, count, element, layout.length.into(), layout.by_value, layout.alignment as _)
    }
    .into()
}
