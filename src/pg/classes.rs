//! The catalog's operator classes for the six built-in access methods.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use advisor::Method;
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashMap;

use super::{catalog, spi};

#[derive(Clone, Debug)]
pub struct Class {
    pub oid: Oid,
    pub method: Method,
    pub family: Oid,
    pub input_type: Oid,
    /// Invalid where the index stores the input itself.
    pub stored_type: Oid,
    /// With its schema, unless it is built in.
    pub name: Arc<str>,
}

impl Class {
    /// A support function, by its number in the access method.
    pub fn function(&self, number: u32) -> Option<Oid> {
        let function = catalog::family_function(self.family, self.input_type, self.input_type, number as i16);
        (function != Oid::INVALID).then_some(function)
    }
}

/// A class that accepts some type.
#[derive(Clone)]
pub struct Fit {
    pub class: Class,
    pub is_default: bool,
}

pub struct Classes {
    all: Vec<Class>,
    by_type: RefCell<FxHashMap<Oid, Rc<[Fit]>>>,
}

pub fn method_oid(method: Method) -> Oid {
    match method {
        Method::Btree => pg_sys::BTREE_AM_OID,
        Method::Hash => pg_sys::HASH_AM_OID,
        Method::Gist => pg_sys::GIST_AM_OID,
        Method::SpGist => pg_sys::SPGIST_AM_OID,
        Method::Gin => pg_sys::GIN_AM_OID,
        Method::Brin => pg_sys::BRIN_AM_OID,
    }
}

impl Classes {
    /// Needs neutral settings.
    pub fn load() -> Self {
        let sql = "SELECT oid, opcmethod, opcfamily, opcintype, opckeytype,
                   concat(nullif(opcnamespace::regnamespace || '.', 'pg_catalog.'), quote_ident(opcname))
                   FROM pg_opclass ORDER BY oid";
        let class = |row: spi::Row| {
            let method = Method::ALL.into_iter().find(|&method| method_oid(method) == row.get(1))?;
            let name = row.get::<String>(5).into();
            Some(Class {
                oid: row.get(0),
                method,
                family: row.get(2),
                input_type: row.get(3),
                stored_type: row.get(4),
                name,
            })
        };
        Self { all: spi::map(sql, &[], class).into_iter().flatten().collect(), by_type: RefCell::default() }
    }

    pub fn get(&self, oid: Oid) -> Option<&Class> {
        self.all.iter().find(|class| class.oid == oid)
    }

    /// One class of each family that accepts the type, the defaults first.
    pub fn fitting(&self, type_oid: Oid) -> Rc<[Fit]> {
        let find = || {
            let defaults = Method::ALL.map(|method| catalog::default_class(type_oid, method_oid(method)));
            let accepting = self.all.iter().filter(|class| catalog::is_binary_coercible(type_oid, class.input_type));
            let fits = accepting.map(|class| Fit { class: class.clone(), is_default: defaults.contains(&class.oid) });
            let mut fits: Vec<_> = fits.collect();
            fits.sort_by_key(|fit| (!fit.is_default, fit.class.input_type != type_oid));
            itertools::Itertools::unique_by(fits.into_iter(), |fit| fit.class.family).collect()
        };
        self.by_type.borrow_mut().entry(type_oid).or_insert_with(find).clone()
    }
}
