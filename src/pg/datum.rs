//! Works with values as the server holds them.

use std::hash::BuildHasher;

use pgrx::pg_sys::{self, Datum, Oid};

use super::ffi;

/// Describes how a type is stored.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    /// The length is -1 for a value that starts with its own length.
    pub length: i16,
    pub by_value: bool,
    pub alignment: u8,
}

impl Layout {
    pub fn of(type_oid: Oid) -> Self {
        let (mut length, mut by_value, mut alignment) = (0, false, 0);
        // SAFETY: the look-up only fills in the three variables.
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

/// Holds a live value that is not null.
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

    /// Returns the value's bytes where it is. For a value stored out of line, they are those of the pointer.
    pub fn bytes(&self) -> &[u8] {
        if self.layout.by_value {
            // SAFETY: a datum is a plain word.
            return unsafe { std::slice::from_raw_parts((&raw const self.datum).cast(), size_of::<Datum>()) };
        }
        // SAFETY: the caller of `new` promised a live datum of this layout.
        unsafe {
            let size = match self.layout.length {
                -1 => pg_sys::VARSIZE_ANY!(self.datum.cast_mut_ptr::<pg_sys::varlena>()).get() as usize,
                length => ffi::datumGetSize(self.datum, false, length.into()),
            };
            std::slice::from_raw_parts(self.datum.cast_mut_ptr(), size)
        }
    }

    pub fn hash(&self) -> u32 {
        let hash = if self.layout.by_value {
            rustc_hash::FxBuildHasher.hash_one(self.datum.value())
        } else {
            rustc_hash::FxBuildHasher.hash_one(self.bytes())
        };
        (hash ^ hash >> 32) as u32
    }

    fn is_external(&self) -> bool {
        // SAFETY: the caller of `new` promised a live datum of this layout.
        self.layout.length == -1 && unsafe { pg_sys::VARATT_IS_1B_E!(self.datum.cast_mut_ptr::<pg_sys::varlena>()) }
    }

    /// Returns the number of bytes that the value takes inside a tuple.
    pub fn stored_size(&self) -> usize {
        const LONGEST_SHORT: usize = 127;
        match self.layout.length {
            // SAFETY: the caller of `new` promised a live datum of this layout.
            -1 if self.is_external() => 4 + unsafe { pg_sys::toast_datum_size(self.datum) },
            -1 => {
                // SAFETY: the caller of `new` promised a live datum of this layout.
                let short = 1 + unsafe {
                    pg_sys::VARSIZE_ANY_EXHDR!(self.datum.cast_mut_ptr::<pg_sys::varlena>()).get() as usize
                };
                if short <= LONGEST_SHORT { short } else { self.bytes().len() }
            }
            length if length > 0 => length as usize,
            _ => self.bytes().len(),
        }
    }

    /// Returns the value's size once it is fetched and decompressed.
    pub fn full_size(&self) -> usize {
        // SAFETY: the caller of `new` promised a live datum of this layout.
        if self.layout.length == -1 { unsafe { pg_sys::toast_raw_datum_size(self.datum) } } else { self.stored_size() }
    }

    /// Returns self-contained bytes, uncompressed and with a full header.
    pub fn flattened(&self) -> Vec<u8> {
        if self.layout.length != -1 {
            return self.bytes().to_vec();
        }
        // SAFETY: the result is a value of the same type.
        unsafe { Self::new(pg_sys::pg_detoast_datum(self.datum.cast_mut_ptr()).into(), self.layout) }.bytes().to_vec()
    }

    /// Returns self-contained bytes, or `None` if getting them would mean reading a table.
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

/// Keeps values from `Value::flattened` in memory of their own that is aligned for any type.
pub struct Held {
    words: Vec<u64>,
    /// Each value starts at this word. `None` stands for NULL.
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

    pub fn bytes(&self) -> usize {
        size_of_val(&self.words[..]) + size_of_val(&self.starts[..])
    }

    pub fn get(&self, number: usize) -> Option<Datum> {
        let words = &self.words[self.starts[number]?..];
        Some(if self.by_value { words[0].into() } else { words.as_ptr().into() })
    }
}

/// # Safety
/// `values` have this type and layout.
pub unsafe fn make_array(values: &[Datum], element: Oid, layout: Layout) -> Datum {
    let (values, count) = (values.as_ptr().cast_mut(), values.len() as i32);
    // SAFETY: the caller vouches for the values, and the server only reads them.
    unsafe {
        pg_sys::construct_array(values, count, element, layout.length.into(), layout.by_value, layout.alignment as _)
    }
    .into()
}
