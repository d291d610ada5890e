create table migrated (n int);
