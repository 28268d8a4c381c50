//! Loads the catalog's operator classes for the six built-in access methods.

use std::cell::RefCell;
use std::rc::Rc;
use std::sync::Arc;

use advisor::Method;
use advisor::vetted::{self, Soundness};
use pgrx::pg_sys::{self, Oid};
use rustc_hash::FxHashMap;

use super::{catalog, spi};

#[derive(Clone, Debug)]
pub struct Class {
    pub oid: Oid,
    pub method: Method,
    pub family: Oid,
    pub input_type: Oid,
    /// The OID is invalid where the index stores the input itself.
    pub stored_type: Oid,
    /// The name has its schema, unless the class is built in.
    pub name: Arc<str>,
    /// The rating holds for the types that the class was tested with. `Classes::soundness` rates it for a given type.
    soundness: Soundness,
}

impl Class {
    /// Returns a support function, by its number in the access method.
    pub fn function(&self, number: u32) -> Option<Oid> {
        let function = catalog::family_function(self.family, self.input_type, self.input_type, number as i16);
        (function != Oid::INVALID).then_some(function)
    }
}

/// Describes a class that accepts some type.
#[derive(Clone)]
pub struct Fit {
    pub class: Class,
    pub is_default: bool,
    pub soundness: Soundness,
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
    /// The settings must be neutral.
    pub fn load() -> Self {
        let sql = "SELECT c.oid, opcmethod, opcfamily, opcintype, opckeytype,
                          concat(nullif(opcnamespace::regnamespace || '.', 'pg_catalog.'), quote_ident(opcname)),
                          CASE WHEN c.oid < 16384 THEN 'core' ELSE e.extname::text END, opcname::text
                   FROM pg_opclass c LEFT JOIN pg_depend d ON (d.classid, d.objid, d.deptype) = ('pg_opclass'::regclass, c.oid, 'e')
                   LEFT JOIN pg_extension e ON e.oid = d.refobjid ORDER BY c.oid";
        let vetted: FxHashMap<_, _> = vetted::classes().collect();
        let class = |row: spi::Row| {
            let method = Method::ALL.into_iter().find(|&method| method_oid(method) == row.get(1))?;
            let (name, extension, bare_name) =
                (row.get::<String>(5).into(), row.get::<String>(6), row.get::<String>(7));
            let soundness = vetted.get(&[&extension, method.name(), &bare_name]).copied();
            Some(Class {
                oid: row.get(0),
                method,
                family: row.get(2),
                input_type: row.get(3),
                stored_type: row.get(4),
                name,
                soundness: soundness.unwrap_or(Soundness::Untested),
            })
        };
        Self { all: spi::map(sql, &[], class).into_iter().flatten().collect(), by_type: RefCell::default() }
    }

    pub fn get(&self, oid: Oid) -> Option<&Class> {
        self.all.iter().find(|class| class.oid == oid)
    }

    /// A class for all arrays or all ranges also runs functions that come with the type.
    pub fn soundness(&self, class: &Class, type_oid: Oid) -> Soundness {
        let base = catalog::base_type(type_oid);
        let of_type = match class.input_type {
            pg_sys::ANYARRAYOID => {
                let element = catalog::element_type(base);
                let method = if class.method == Method::Hash { Method::Hash } else { Method::Btree };
                let of_element = self.get(catalog::default_class(element, method_oid(method)));
                of_element.map_or(Soundness::Raises, |it| self.soundness(it, element))
            }
            pg_sys::ANYRANGEOID | pg_sys::ANYMULTIRANGEOID if !catalog::is_built_in(base) => Soundness::Untested,
            // GiST turns the bounds into doubles, which on 18 raises for a huge one.
            pg_sys::ANYRANGEOID if (class.method, base) == (Method::Gist, pg_sys::NUMRANGEOID) => Soundness::Raises,
            pg_sys::RECORDOID => Soundness::Untested,
            _ => Soundness::Harmless,
        };
        class.soundness.max(of_type)
    }

    /// Returns one class of each family that accepts the type, the defaults first.
    pub fn fitting(&self, type_oid: Oid) -> Rc<[Fit]> {
        let find = || {
            let defaults = Method::ALL.map(|method| catalog::default_class(type_oid, method_oid(method)));
            let accepting = self.all.iter().filter(|class| catalog::is_binary_coercible(type_oid, class.input_type));
            let fits = accepting.map(|class| Fit {
                class: class.clone(),
                is_default: defaults.contains(&class.oid),
                soundness: self.soundness(class, type_oid),
            });
            let mut fits: Vec<_> = fits.collect();
            fits.sort_by_key(|fit| (!fit.is_default, fit.class.input_type != type_oid));
            itertools::Itertools::unique_by(fits.into_iter(), |fit| fit.class.family).collect()
        };
        self.by_type.borrow_mut().entry(type_oid).or_insert_with(find).clone()
    }

    /// Returns those classes of `fitting` that may be advised, the soundest first.
    pub fn advisable(&self, type_oid: Oid) -> Vec<Fit> {
        let mut fits = self.fitting(type_oid).to_vec();
        fits.retain(|fit| fit.soundness != Soundness::LosesRows);
        fits.sort_by_key(|fit| fit.soundness);
        fits
    }
}
