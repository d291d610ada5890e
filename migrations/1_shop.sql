create table bulkhead_demo.products (
    id int primary key,
    name text not null,
    category text not null,
    price_cents int not null,
    sold bigint not null default 0
);

create table bulkhead_demo.orders (
    id bigint generated always as identity primary key,
    product_id int not null references bulkhead_demo.products,
    price_cents int not null,
    placed_at timestamptz not null default now()
);

insert into bulkhead_demo.products (id, name, category, price_cents, sold)
select n, 'Product ' || n, (array['books', 'garden', 'kitchen', 'tools'])[1 + n % 4], 500 + n * 37 % 9500, n * 7919 % 101
  from generate_series(1, 1000) as n;

analyze bulkhead_demo.products;
