//! What an index stores for a value, as its operator class's own support functions tell.

use advisor::Method;
use pgrx::pg_sys::{self, Datum, FmgrInfo, Oid};

use super::definition::Column;
use crate::analyze::postgis;
use crate::pg::catalog;
use crate::pg::classes::Class;
use crate::pg::datum::{Layout, Value};

// Support function numbers from headers that pgrx does not bind.
const BTREE_EQUAL_IMAGE: u32 = 4;
const SPGIST_CONFIG: u32 = 1;

/// Whether a btree may keep one copy of equal values: not so for numeric, where 1.0 equals 1.00.
pub fn equal_means_identical(column: &Column) -> bool {
    let ask = |class: &Class| {
        let function = class.function(BTREE_EQUAL_IMAGE)?;
        // SAFETY: the function takes the class's input type.
        Some(unsafe { pg_sys::OidFunctionCall1Coll(function, column.collation, class.input_type.into()) }.value() != 0)
    };
    column.class.as_ref().and_then(ask).unwrap_or(false)
}

/// Whether an index-only scan can get the value back.
pub fn can_return(class: &Class, type_oid: Oid) -> bool {
    /// `spgConfigOut`.
    #[derive(Default)]
    #[repr(C)]
    struct Configuration([Oid; 3], bool, bool);
    match class.method {
        Method::Btree => true,
        Method::Gist => {
            class.function(pg_sys::GIST_FETCH_PROC).is_some() || class.function(pg_sys::GIST_COMPRESS_PROC).is_none()
        }
        Method::SpGist => class.function(SPGIST_CONFIG).is_some_and(|function| {
            let mut configuration = Configuration::default();
            // SAFETY: `spgConfigIn` holds only the type.
            unsafe {
                pg_sys::OidFunctionCall2Coll(
                    function,
                    Oid::INVALID,
                    (&raw const type_oid).into(),
                    (&raw mut configuration).into(),
                )
            };
            configuration.1
        }),
        Method::Hash | Method::Gin | Method::Brin => false,
    }
}

/// The size of the hash, bounding box or the like that is all the index holds, however large the value.
pub fn summary_size(class: &Class, type_oid: Oid) -> Option<u32> {
    /// A jsonb key or value that is longer than 125 bytes is stored as a hash.
    const JSONB_ENTRY: u32 = 132;
    /// Four dimensions, each with two bounds.
    const POSTGIS_BOX: u32 = 36;
    let stored = class.stored_type;
    match class.method {
        Method::Hash => Some(4),
        Method::Gin if (class.input_type, &*class.name) == (pg_sys::JSONBOID, "jsonb_ops") => Some(JSONB_ENTRY),
        Method::Gin if stored == pg_sys::ANYELEMENTOID => {
            catalog::largest_size(catalog::element_type(catalog::base_type(type_oid)), -1)
        }
        // It spreads a long value over several levels.
        Method::SpGist if class.input_type == pg_sys::TEXTOID => Some(0),
        Method::Gist if postgis::is_box(stored) => Some(POSTGIS_BOX),
        _ => fixed_size(class),
    }
}

/// How the values of a column turn into what is stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Encoding {
    Plain,
    Fixed(u32),
    /// By a GiST class's `compress`.
    Compressed(Oid),
    /// By a GIN class's `extractValue`, into any number of keys of a type.
    Extracted(Oid, Oid),
}

impl Encoding {
    pub fn of(column: &Column) -> Self {
        let Some(class) = &column.class else { return Self::Plain };
        let special = match class.method {
            Method::Gin => class.function(pg_sys::GIN_EXTRACTVALUE_PROC).map(|function| {
                let key_type = match class.stored_type {
                    pg_sys::ANYELEMENTOID => catalog::element_type(catalog::base_type(column.type_oid)),
                    Oid::INVALID => column.type_oid,
                    stored => stored,
                };
                Self::Extracted(function, key_type)
            }),
            Method::Gist => fixed_size(class).map(Self::Fixed).or_else(|| {
                class
                    .function(pg_sys::GIST_COMPRESS_PROC)
                    .filter(|_| class.stored_type != Oid::INVALID)
                    .map(Self::Compressed)
            }),
            Method::SpGist => fixed_size(class).map(Self::Fixed),
            _ => None,
        };
        special.unwrap_or(Self::Plain)
    }
}

fn fixed_size(class: &Class) -> Option<u32> {
    let stored = Some(class.stored_type).filter(|&it| it != Oid::INVALID && it != pg_sys::ANYELEMENTOID)?;
    u32::try_from(Layout::of(stored).length).ok()
}

/// A support function, ready to be called on many values.
pub struct Encoder {
    function: FmgrInfo,
    collation: Oid,
}

impl Encoder {
    pub fn new(function: Oid, column: &Column) -> Self {
        let mut info = FmgrInfo::default();
        // SAFETY: the options outlive the encoder.
        unsafe {
            pg_sys::fmgr_info(function, &mut info);
            pg_sys::set_fn_opclass_options(&mut info, column.class_options);
        }
        let collation = if column.collation == Oid::INVALID { pg_sys::DEFAULT_COLLATION_OID } else { column.collation };
        Self { function: info, collation }
    }

    /// # Safety
    /// This is a GiST class's `compress` to a type of varying size, and `value` has its input type.
    pub unsafe fn compress(&mut self, value: Value) -> Option<Value> {
        let mut entry = pg_sys::GISTENTRY { key: value.datum, leafkey: true, ..Default::default() };
        let layout = Layout { length: -1, by_value: false, alignment: pg_sys::TYPALIGN_INT };
        // SAFETY: the caller's.
        unsafe {
            let result = pg_sys::FunctionCall1Coll(&mut self.function, self.collation, (&raw mut entry).into());
            let key = (*result.cast_mut_ptr::<pg_sys::GISTENTRY>()).key;
            (!key.is_null()).then(|| Value::new(key, layout))
        }
    }

    /// # Safety
    /// This is a GIN class's `extractValue` to keys of `layout`, and `value` has its input type.
    pub unsafe fn extract(&mut self, value: Value, layout: Layout) -> Vec<Value> {
        let (mut count, mut nulls) = (0_i32, std::ptr::null_mut::<bool>());
        // SAFETY: the caller's. The function returns `count` keys, and flags for them if any is null.
        unsafe {
            let keys = pg_sys::FunctionCall3Coll(
                &mut self.function,
                self.collation,
                value.datum,
                (&raw mut count).into(),
                (&raw mut nulls).into(),
            );
            let present =
                (0..count.max(0) as usize).filter(|&at| !keys.is_null() && (nulls.is_null() || !*nulls.add(at)));
            present.map(|at| Value::new(*keys.cast_mut_ptr::<Datum>().add(at), layout)).collect()
        }
    }
}
