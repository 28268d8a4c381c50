//! Works out what an index stores for a value, from its operator class's own support functions.

use advisor::Method;
use pgrx::pg_sys::{self, Oid};

use super::definition::Column;
use crate::pg::catalog;
use crate::pg::classes::Class;
use crate::pg::datum::Layout;
use crate::pg::postgis;

/// Returns the size of the hash, bounding box or the like, where that is all the index holds however large the value.
pub fn summary_size(class: &Class, type_oid: Oid) -> Option<u32> {
    /// A jsonb key or value that is longer than 125 bytes is stored as a hash.
    const JSONB_ENTRY: u32 = 132;
    /// A box has up to four dimensions, each with two bounds.
    const POSTGIS_BOX: u32 = 36;
    let stored = class.stored_type;
    match class.method {
        Method::Hash => Some(4),
        Method::Gin if (class.input_type, &*class.name) == (pg_sys::JSONBOID, "jsonb_ops") => Some(JSONB_ENTRY),
        Method::Gin if stored == pg_sys::ANYELEMENTOID => {
            catalog::largest_size(catalog::element_type(catalog::base_type(type_oid)), -1)
        }
        // A radix tree spreads a long value over several levels.
        Method::SpGist if class.input_type == pg_sys::TEXTOID => Some(0),
        Method::Gist if postgis::is_box(stored) => Some(POSTGIS_BOX),
        _ => fixed_size(class),
    }
}

/// Says how the values of a column turn into what is stored.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub enum Encoding {
    Plain,
    Fixed(u32),
    /// A GiST class's `compress` function makes the key.
    Compressed(Oid),
    /// A GIN class's `extractValue` function makes any number of keys, whose type is the second OID.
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
                let compress = class.function(pg_sys::GIST_COMPRESS_PROC)?;
                if class.stored_type == Oid::INVALID { None } else { Some(Self::Compressed(compress)) }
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
