//! Lends a sandbox another session's custom settings, such as `app.tenant`, and leaves none of them defined.
//!
//! The server never forgets such a name, and `current_setting(name, true)` would give '' in place of NULL from then on.
//! So the setting is put away under a name that no one can ask for, and taken out again for the next sandbox.

use std::cell::RefCell;

use pgrx::pg_sys;

use super::node::Ptr;
use super::version;

/// This byte stands for the first dot in a name that has been put away. No setting's name may contain it.
const HIDDEN_DOT: u8 = 1;

thread_local! {
    static LENT: RefCell<Vec<Vec<u8>>> = const { RefCell::new(Vec::new()) };
}

/// Must be called before a sandbox sets `name`.
pub fn lend(name: &[u8]) {
    let Some(dot) = name.iter().position(|&byte| byte == b'.') else { return };
    let settings = version::all_settings();
    if find(&settings, name).is_none() {
        LENT.with_borrow_mut(|lent| lent.push(name.into()));
        if let Some(hidden) = find(&settings, &[&name[..dot], &[HIDDEN_DOT], &name[dot + 1..]].concat()) {
            rename(hidden, dot, b'.');
        }
    }
}

pub fn count_lent() -> usize {
    LENT.with_borrow(Vec::len)
}

/// Must be called after a sandbox's rollback. `earlier` is `count_lent` from before the sandbox.
pub fn take_back(earlier: usize) {
    for name in LENT.with_borrow_mut(|lent| lent.split_off(earlier.min(lent.len()))) {
        // A library that was loaded meanwhile may have made a real setting of it.
        let setting =
            find(&version::all_settings(), &name).filter(|it| it.flags & pg_sys::GUC_CUSTOM_PLACEHOLDER as i32 != 0);
        if let Some((setting, dot)) = setting.zip(name.iter().position(|&byte| byte == b'.')) {
            rename(setting, dot, HIDDEN_DOT);
        }
    }
}

fn find(settings: &[Ptr<pg_sys::config_generic>], name: &[u8]) -> Option<Ptr<pg_sys::config_generic>> {
    settings
        .iter()
        .copied()
        .find(|it| it.string(|it| it.name).is_some_and(|it| it.to_bytes().eq_ignore_ascii_case(name)))
}

fn rename(setting: Ptr<pg_sys::config_generic>, place: usize, byte: u8) {
    // SAFETY: a placeholder owns its name, which is longer than `place`.
    unsafe { setting.name.cast_mut().add(place).write(byte as _) };
    version::after_renaming_a_setting();
}
