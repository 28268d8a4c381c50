//! Calls the support functions of an operator class.

use advisor::Method;
use pgrx::pg_sys::{self, Datum, FmgrInfo, Oid};

use super::classes::Class;
use super::datum::{Layout, Value};

// These support function numbers come from headers that pgrx does not bind.
const BTREE_EQUAL_IMAGE: u32 = 4;
const SPGIST_CONFIG: u32 = 1;

/// Points to the options of an index's key, as its class has parsed them. The pointer is null if the key has none.
#[derive(Clone, Copy, Default)]
pub struct ClassOptions(pub(super) *mut pg_sys::bytea);

impl ClassOptions {
    pub fn raw(self) -> *mut pg_sys::bytea {
        self.0
    }
}

/// Returns whether a btree may keep one copy of equal values. It may not for numeric, where 1.0 equals 1.00.
pub fn equal_means_identical(class: &Class, collation: Oid) -> bool {
    // SAFETY: the function takes the class's input type.
    let ask =
        |function| unsafe { pg_sys::OidFunctionCall1Coll(function, collation, class.input_type.into()) }.value() != 0;
    class.method == Method::Btree && class.function(BTREE_EQUAL_IMAGE).is_some_and(ask)
}

/// Returns whether an index-only scan can get the value back.
pub fn can_return(class: &Class, type_oid: Oid) -> bool {
    /// Mirrors `spgConfigOut`.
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

/// Holds a support function, ready to be called on many values.
pub struct Encoder {
    function: FmgrInfo,
    collation: Oid,
}

impl Encoder {
    pub fn new(function: Oid, options: ClassOptions, collation: Oid) -> Self {
        let mut info = FmgrInfo::default();
        // SAFETY: the options outlive the encoder.
        unsafe {
            pg_sys::fmgr_info(function, &mut info);
            pg_sys::set_fn_opclass_options(&mut info, options.0);
        }
        let collation = if collation == Oid::INVALID { pg_sys::DEFAULT_COLLATION_OID } else { collation };
        Self { function: info, collation }
    }

    /// # Safety
    /// The function is a GiST class's `compress` to a type of varying size, and `value` has its input type.
    pub unsafe fn compress(&mut self, value: Value) -> Option<Value> {
        let mut entry = pg_sys::GISTENTRY { key: value.datum, leafkey: true, ..Default::default() };
        let layout = Layout { length: -1, by_value: false, alignment: pg_sys::TYPALIGN_INT };
        // SAFETY: the caller vouches for the function and the value's type.
        unsafe {
            let result = pg_sys::FunctionCall1Coll(&mut self.function, self.collation, (&raw mut entry).into());
            let key = (*result.cast_mut_ptr::<pg_sys::GISTENTRY>()).key;
            (!key.is_null()).then(|| Value::new(key, layout))
        }
    }

    /// # Safety
    /// The function is a GIN class's `extractValue` to keys of `layout`, and `value` has its input type.
    pub unsafe fn extract(&mut self, value: Value, layout: Layout) -> Vec<Value> {
        let (mut count, mut nulls) = (0_i32, std::ptr::null_mut::<bool>());
        // SAFETY: the caller vouches for the function and the types. The function returns `count` keys, and flags for
        // them if any is null.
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
