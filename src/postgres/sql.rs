//! What can be told of a statement from its text. Every doubt is settled the safe way.

use super::lexer::{Kind, Lexer, Token, is_word_byte, tokens};

const TRANSACTION_CONTROL: [&str; 7] =
    ["begin", "start", "commit", "end", "rollback", "abort", "prepare"];
const QUERIES: [&str; 5] = ["select", "with", "values", "table", "show"];
const WRITES: [&str; 5] = ["insert", "update", "delete", "merge", "into"];
/// Statements that leave nothing on their connection, unless through a function.
const STATELESS: [&str; 11] = [
    "select", "insert", "update", "delete", "with", "merge", "values", "table", "show", "explain",
    "notify",
];
/// The body of a `DO` is a literal, which may hold any of the others.
const SETTINGS_CONTROL: [&str; 4] = ["set", "reset", "discard", "do"];
/// Functions whose work a cancel would undo or cut short, although they write no row here.
const LASTING_FUNCTIONS: [&str; 3] = ["pg_notify", "dblink", "pg_logical_emit_message"];

/// What a statement that ran to its end may have left on its connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Leftover {
    Nothing,
    /// Such as a temporary table, a `LISTEN` or an advisory lock. Only `reset_session` clears it.
    SessionState,
    /// A changed setting, or an open transaction.
    SettingOrTransaction,
}

/// A prepared statement is only ever one, so the hot path lexes no further than its first word.
pub(crate) fn leftover(sql: &str, prepared: bool) -> Leftover {
    let by_first_word = |first| match first {
        Token::Word(word) if is_any(word, &STATELESS) => Leftover::Nothing,
        Token::Word(word)
            if !is_any(word, &TRANSACTION_CONTROL) && !is_any(word, &SETTINGS_CONTROL) =>
        {
            Leftover::SessionState
        }
        _ => Leftover::SettingOrTransaction,
    };
    let starts_with = |word: &[u8]| {
        sql.as_bytes().get(..word.len()).is_some_and(|it| it.eq_ignore_ascii_case(word))
    };
    let by_statements = match prepared {
        true if starts_with(b"select ") => None,
        true => first_words(sql).next().map(by_first_word),
        false => first_words(sql).map(by_first_word).max(),
    };
    // Parentheses and the letter p are few, so words are found by looking around each.
    let by_word_at = |at| match sql.as_bytes().split_at(at) {
        (before, [b'(', ..]) => left_by_function(before),
        (before, [_, b'g' | b'G', b'_', rest @ ..]) if updates_settings(before, rest) => {
            Leftover::SettingOrTransaction
        }
        (before, rest) if ends_with(before, "tem") => left_by_temp(&before[..at - 3], &rest[1..]),
        _ => Leftover::Nothing,
    };
    let by_later_words = memchr::memchr3_iter(b'(', b'p', b'P', sql.as_bytes()).map(by_word_at);
    by_later_words.chain(by_statements).max().unwrap_or(Leftover::Nothing)
}

/// `before` is the text up to an opening parenthesis.
fn left_by_function(before: &[u8]) -> Leftover {
    let name = before.trim_ascii_end();
    let name = name.strip_suffix(b"\"").unwrap_or(name);
    if ends_with(name, "set_config") {
        Leftover::SettingOrTransaction
    } else if ends_with(name, "advisory_lock") || ends_with(name, "advisory_lock_shared") {
        Leftover::SessionState
    } else {
        Leftover::Nothing
    }
}

/// Finds `UPDATE pg_settings`, which is a `SET`, from the text on each side of a `pg_`.
fn updates_settings(before: &[u8], after: &[u8]) -> bool {
    let before = before.trim_ascii_end();
    after.get(..8).is_some_and(|name| name.eq_ignore_ascii_case(b"settings"))
        && (ends_with(before, "update") || ends_with(before, "update pg_catalog."))
}

/// Finds `SELECT INTO TEMP` and its kin, from the text on each side of the letters `temp`.
fn left_by_temp(before: &[u8], after: &[u8]) -> Leftover {
    let suffix = &after[..after.iter().take_while(|&&byte| is_word_byte(byte)).count()];
    let is_keyword = (suffix.is_empty() || suffix.eq_ignore_ascii_case(b"orary"))
        && ["into", "local", "global", "create"]
            .iter()
            .any(|word| ends_with(before.trim_ascii_end(), word));
    if is_keyword || ends_with(before, "pg_") { Leftover::SessionState } else { Leftover::Nothing }
}

fn ends_with(text: &[u8], end: &str) -> bool {
    let start = text.len().checked_sub(end.len());
    start.is_some_and(|start| text[start..].eq_ignore_ascii_case(end.as_bytes()))
}

/// The first word of each statement, and a doubt wherever it stands.
fn first_words(sql: &str) -> impl Iterator<Item = Token<'_>> {
    let mut at_start = true;
    tokens(sql).filter(move |&token| {
        let is_first = std::mem::replace(&mut at_start, token == Token::Semicolon);
        token == Token::Doubt || (is_first && token != Token::Semicolon)
    })
}

/// Whether any statement here may begin or end a transaction.
pub(super) fn may_control_transaction(sql: &str) -> bool {
    first_words(sql)
        .any(|first| !matches!(first, Token::Word(word) if !is_any(word, &TRANSACTION_CONTROL)))
}

/// Whether the text is a `NOTIFY`, or names a function that acts outside this server's tables.
pub(super) fn acts_outside_tables(sql: &str) -> bool {
    let sql = sql.to_ascii_lowercase();
    LASTING_FUNCTIONS.iter().any(|name| sql.contains(name))
        || first_words(&sql).any(|first| first == Token::Word("notify"))
}

/// The text on one line, without its comments, and with `?` for each literal.
pub(crate) fn without_literals(sql: &str) -> String {
    let mut shown = String::new();
    let (mut in_set, mut in_literal, mut at_start) = (false, false, true);
    let mut in_set_value = false;
    for (kind, text) in Lexer(sql) {
        if kind == Kind::Word && std::mem::take(&mut at_start) {
            in_set = is_any(text, &["set", "alter"]);
        }
        // A word right after a digit is the rest of a number, as in 0x1f. SET takes bare words as values.
        let is_literal = match kind {
            Kind::Literal => true,
            Kind::Word | Kind::Other => {
                in_set_value || (in_literal && (kind == Kind::Word || text == "."))
            }
            _ => false,
        };
        match kind {
            _ if is_literal => shown.extend((!in_literal).then_some('?')),
            Kind::Space if shown.is_empty() || shown.ends_with(' ') => {}
            Kind::Space => shown.push(' '),
            Kind::Doubt => shown.push('?'),
            _ => shown.push_str(text),
        }
        in_literal = is_literal;
        at_start |= kind == Kind::Semicolon;
        in_set_value = !at_start && (in_set_value || (in_set && is_any(text, &["=", "to"])));
    }
    shown.truncate(shown.trim_end().len());
    shown
}

/// Whether this is one statement that only reads, as far as its text shows.
pub(super) fn is_lone_query(sql: &str) -> bool {
    let mut words = Vec::new();
    let mut ended = false;
    for token in tokens(sql) {
        match token {
            Token::Word(word) if !ended => words.push(word),
            Token::Semicolon => ended = !words.is_empty(),
            _ => return false,
        }
    }
    let follows = |before: &[&str], word: &[&str]| {
        words.windows(2).filter(|w| is_any(w[0], before) && is_any(w[1], word)).count()
    };
    let reads = words.first().is_some_and(|first| {
        is_any(first, &QUERIES) || (is_any(first, &["copy"]) && follows(&["to"], &["stdout"]) > 0)
    });
    // FOR UPDATE and FOR NO KEY UPDATE only lock.
    reads
        && words.iter().filter(|word| is_any(word, &WRITES)).count()
            == follows(&["for", "key"], &["update"])
}

fn is_any(word: &str, keywords: &[&str]) -> bool {
    keywords.iter().any(|keyword| word.eq_ignore_ascii_case(keyword))
}

#[cfg(test)]
mod tests {
    use super::*;

    fn may_open_transaction(sql: &str, prepared: bool) -> bool {
        leftover(sql, prepared) == Leftover::SettingOrTransaction
    }

    #[test]
    fn what_a_statement_leaves_is_told_from_its_text() {
        for (sql, expected) in [
            ("update t set n = 1 where f(n)", Leftover::Nothing),
            ("select pg_advisory_xact_lock(1), 'reset'", Leftover::Nothing),
            ("select pg_try_advisory_lock (1)", Leftover::SessionState),
            ("create temp table a ()", Leftover::SessionState),
            ("select 1 INTO TEMPORARY a", Leftover::SessionState),
            ("select 1 into table pg_temp.a", Leftover::SessionState),
            ("explain analyze create temp table a as select 1", Leftover::SessionState),
            ("insert into templates select attempts, temp from t", Leftover::Nothing),
            ("select setting from pg_catalog.pg_settings", Leftover::Nothing),
            ("UPDATE pg_settings SET setting = 0", Leftover::SettingOrTransaction),
            ("listen a", Leftover::SessionState),
            ("do 'begin set a.b = 1; end'", Leftover::SettingOrTransaction),
            ("/* */ SET a.b = 1", Leftover::SettingOrTransaction),
            ("discard all", Leftover::SettingOrTransaction),
            ("select \"set_config\"('a.b', '', false)", Leftover::SettingOrTransaction),
            ("select pg_catalog.Set_Config\n($1, $2, false)", Leftover::SettingOrTransaction),
        ] {
            assert_eq!((leftover(sql, true), leftover(sql, false)), (expected, expected), "{sql}");
        }
        assert_eq!(leftover("select 1; reset all", false), Leftover::SettingOrTransaction);
    }

    #[test]
    fn no_literal_or_comment_is_shown() {
        for (sql, expected) in [
            (
                "select a1, \"b 2\"\n  from t where n = $12",
                "select a1, \"b 2\" from t where n = $12",
            ),
            (
                "select 'it''s', 1.5e3, 0x1f /* secret */, $a$ secret $a$ -- secret",
                "select ?, ?, ? , ?",
            ),
            (r"select e'se\'cret', 'secret'", "select e?"),
            ("select 'secret cut sho", "select ?"),
            ("set app.key = secret; select a", "set app.key = ?; select a"),
            ("set app.key to \"secret\"", "set app.key to ?"),
        ] {
            assert_eq!(without_literals(sql), expected);
        }
    }

    #[test]
    fn a_begin_is_seen_however_it_is_spelled() {
        for sql in [
            "BEGIN",
            " ;;begin work",
            "/* a /* b */ c */StArT transaction",
            "-- x\rbegin",
            "\u{c}begin",
        ] {
            assert!(may_open_transaction(sql, true), "{sql}");
            assert!(may_open_transaction(sql, false), "{sql}");
        }
        for script in [
            "select 1; begin",
            "select ';'; /**/ begin",
            "select $a$ $$ $a$;begin",
            r"select e'\''; begin; --'",
            "select a$$; begin; --$$",
        ] {
            assert!(may_open_transaction(script, false), "{script}");
        }
    }

    #[test]
    fn ordinary_statements_are_not_taken_for_a_begin() {
        for sql in [
            "",
            "select 1;",
            "-- begin\nselect 1",
            "with a as (select 1) table a",
            "select '; begin', \"; begin\", $$; begin$$, $1",
            "update t set started = 1; select é",
        ] {
            assert!(!may_open_transaction(sql, true), "{sql}");
            assert!(!may_open_transaction(sql, false), "{sql}");
        }
    }

    #[test]
    fn only_a_single_read_is_a_lone_query() {
        for sql in [
            "select 1;",
            "(select 'insert')",
            "/* c */ WITH a AS (select 1) select * from a",
            "select * from t for no key update",
            "copy t to stdout",
        ] {
            assert!(is_lone_query(sql), "{sql}");
        }
        for sql in [
            "",
            "select 1; select 2",
            "with a as (delete from t returning 1) table a",
            "select 1 into t",
            "commit",
            "call p()",
            "copy t from stdin",
            "select 'cut sho",
        ] {
            assert!(!is_lone_query(sql), "{sql}");
        }
    }

    #[test]
    fn no_text_makes_the_reader_panic_or_call_a_commit_a_query() {
        let pieces = [
            "'", "\"", "$", "$a$", "\\", "/*", "*/", "--", "\n", ";", "é", "select ", "commit ",
            "1", " ", "temp", "p", "(",
        ];
        let mut rng = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let sql: String =
                (0..rng.usize(..10)).map(|_| pieces[rng.usize(..pieces.len())]).collect();
            assert!(leftover(&sql, true) <= leftover(&sql, false), "{sql}");
            assert!(without_literals(&sql).len() <= sql.len(), "{sql}");
            assert!(!(is_lone_query(&sql) && may_control_transaction(&sql)), "{sql}");
        }
    }
}
