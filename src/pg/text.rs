//! Carries text to and from the server. stis only ever joins such text with ASCII, so outside UTF-8 databases each byte
//! travels as one character, and comes back as it was in any encoding.

use std::ffi::{CStr, CString, c_char};

use pgrx::pg_sys;
use pgrx::pg_sys::pg_enc::{PG_SQL_ASCII, PG_UTF8};

/// The source of the running statement may be long, so it is measured only when it is needed.
#[derive(Clone, Copy)]
pub struct QueryText(*const c_char);

impl QueryText {
    /// # Safety
    /// `text` is null, or a C string that lives for as long as the result is used.
    pub(super) unsafe fn new(text: *const c_char) -> Self {
        Self(text)
    }

    pub fn of(query: super::node::Ptr<pg_sys::QueryDesc>) -> Self {
        Self(query.sourceText)
    }

    pub fn is_empty(self) -> bool {
        // SAFETY: the caller of `new` promised null or a live C string.
        unsafe { self.0.as_ref() }.is_none_or(|&first| first == 0)
    }

    pub fn bytes(&self) -> &[u8] {
        // SAFETY: the caller of `new` promised null or a live C string.
        if self.is_empty() { &[] } else { unsafe { CStr::from_ptr(self.0) }.to_bytes() }
    }
}

fn database_is(encoding: pg_sys::pg_enc::Type) -> bool {
    // SAFETY: the call only reads a variable.
    unsafe { pg_sys::GetDatabaseEncoding() == encoding as i32 }
}

pub fn decode(bytes: &[u8]) -> String {
    if database_is(PG_UTF8) {
        String::from_utf8_lossy(bytes).into()
    } else {
        bytes.iter().copied().map(char::from).collect()
    }
}

pub fn encode(text: &str) -> CString {
    let byte = |character| u8::try_from(character).unwrap_or(b'?');
    let bytes: Vec<u8> = if database_is(PG_UTF8) { text.into() } else { text.chars().map(byte).collect() };
    CString::new(bytes).expect("the server's text holds no zero byte")
}

/// # Safety
/// `text` is null or a C string.
pub unsafe fn read(text: *const c_char) -> Option<String> {
    // SAFETY: the caller vouches that `text` is a C string.
    (!text.is_null()).then(|| decode(unsafe { CStr::from_ptr(text) }.to_bytes()))
}

/// Returns the characters that the server's text stands for. SQL_ASCII is taken to hold UTF-8.
pub fn to_unicode(text: &str) -> String {
    let bytes = encode(text);
    // SAFETY: the call returns the string itself or a new one, or raises. SQL_ASCII is only checked.
    let convert = || unsafe {
        let converted = pg_sys::pg_server_to_any(bytes.as_ptr(), bytes.count_bytes() as _, PG_UTF8 as _);
        Ok(CStr::from_ptr(converted).to_string_lossy().into())
    };
    super::sandbox::attempt(convert).unwrap_or_else(|_| bytes.to_string_lossy().into())
}

/// Returns at most `limit` bytes, cut between characters. In SQL_ASCII those are UTF-8's, or its clients would get an
/// error.
pub fn clip(bytes: &[u8], limit: usize) -> &[u8] {
    let length = bytes.len().min(limit + 8);
    // SAFETY: the call reads no more than `length` bytes.
    let end = unsafe { pg_sys::pg_mbcliplen(bytes.as_ptr().cast(), length as i32, limit as i32) } as usize;
    let is_inside = |&at: &usize| database_is(PG_SQL_ASCII) && bytes.get(at).is_some_and(|byte| byte >> 6 == 0b10);
    &bytes[..end - (1..=end).rev().take(3).take_while(is_inside).count()]
}

/// Puts the text on one line, and makes it short enough for a message.
pub fn excerpt(text: &str) -> String {
    excerpt_within(text, 120)
}

pub fn excerpt_within(text: &str, limit: usize) -> String {
    shortened(&itertools::join(text.split_ascii_whitespace().take(limit), " "), limit)
}

pub fn shortened(text: &str, limit: usize) -> String {
    let bytes = encode(text);
    let start = clip(bytes.as_bytes(), limit);
    decode(start) + if start.len() < bytes.count_bytes() { "..." } else { "" }
}

pub fn quote_identifier(name: &str) -> String {
    let name = encode(name);
    // SAFETY: the result may be `name` itself, which outlives the read.
    unsafe { read(pg_sys::quote_identifier(name.as_ptr())) }.unwrap_or_default()
}

pub fn quote_literal(text: &str) -> String {
    // SAFETY: the call returns a new string.
    unsafe { read(pg_sys::quote_literal_cstr(encode(text).as_ptr())) }.unwrap_or_default()
}

/// Writes the texts as an array literal.
pub fn array(texts: &[String]) -> String {
    // SAFETY: the datum has just been made as an array of texts.
    super::types::ToSql::to_sql(&texts.to_vec())
        .map(|it| unsafe { output(pg_sys::TEXTARRAYOID, it) })
        .unwrap_or_default()
}

/// Returns a value as its type prints it.
///
/// # Safety
/// `value` has that type.
pub unsafe fn output(type_oid: pg_sys::Oid, value: pg_sys::Datum) -> String {
    let (mut function, mut is_varlena) = (pg_sys::Oid::INVALID, false);
    // SAFETY: the caller vouches for the value's type.
    unsafe {
        pg_sys::getTypeOutputInfo(type_oid, &mut function, &mut is_varlena);
        read(pg_sys::OidOutputFunctionCall(function, value)).unwrap_or_default()
    }
}
